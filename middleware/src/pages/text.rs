//! Makes text that someone else chose fit to be shown.

use std::borrow::Cow;

use icu_properties::CodePointSetData;
use icu_properties::props::{DefaultIgnorableCodePoint, GraphemeExtend};

/// The most accents and joiners after one letter. More would spill over the lines around a name.
const MOST_MARKS: usize = 4;
const BRAILLE_BLANK: char = '\u{2800}';

/// Returns `text` as one line of at most `longest` characters, or `None` if none of it is visible.
///
/// Control, direction and other invisible characters are removed, since they could make a name read
/// as another. Joiners and variation selectors stay where they belong to a script or an emoji. Text
/// that is cut ends with an ellipsis.
pub(crate) fn readable(text: &str, longest: usize) -> Option<String> {
    let mut shown: Vec<char> = Vec::new();
    let mut marks = 0;
    for char in text.chars() {
        let last = shown.last().copied().unwrap_or(' ');
        if char.is_whitespace() || char == BRAILLE_BLANK {
            if last != ' ' {
                shown.push(' ');
            }
        } else if is_mark(char) {
            // A joiner changes nothing after an ASCII letter, so there it could only disguise a
            // name.
            let has_base = last != ' ' && !(is_invisible(char) && last.is_ascii_alphabetic());
            if has_base && marks < MOST_MARKS {
                shown.push(char);
                marks += 1;
            }
        } else if !is_invisible(char) {
            shown.push(char);
            marks = 0;
        }
    }
    if shown.last() == Some(&' ') {
        shown.pop();
    }
    if shown.len() > longest {
        // The cut must not part a letter from its accents, or an emoji from the one that it joins.
        let mut end = longest.saturating_sub(1);
        while end > 0 && (is_mark(shown[end]) || matches!(shown[end - 1], ' ' | '\u{200d}')) {
            end -= 1;
        }
        shown.truncate(end);
        shown.push('…');
    }
    if shown.is_empty() {
        return None;
    }
    Some(shown.into_iter().collect())
}

/// Returns `text` with each character that a reader could not see written as a JSON escape, such as
/// `\u200b`. Use it for text that a person reviews, where nothing may be hidden or removed.
///
/// Control, direction and zero-width characters are escaped, and so are private-use characters and
/// every blank but the space, the tab and the line feed. JSON that `serde_json` wrote stays valid,
/// and keeps its meaning.
///
/// ```
/// assert_eq!(seatgate::pages::visible("a\u{200b}b\u{e0041}"), r"a\u200bb\udb40\udc41");
/// ```
pub fn visible(text: &str) -> Cow<'_, str> {
    if !text.contains(is_hidden) {
        return Cow::Borrowed(text);
    }
    let mut shown = String::with_capacity(text.len());
    for char in text.chars() {
        if is_hidden(char) {
            for unit in char.encode_utf16(&mut [0; 2]) {
                shown.push_str(&format!("\\u{unit:04x}"));
            }
        } else {
            shown.push(char);
        }
    }
    Cow::Owned(shown)
}

fn is_hidden(char: char) -> bool {
    match char {
        ' '..='~' | '\t' | '\n' => false,
        BRAILLE_BLANK | '\u{e000}'..='\u{f8ff}' | '\u{f0000}'.. => true,
        _ => char.is_whitespace() || is_invisible(char),
    }
}

/// Returns whether `char` changes the character before it: an accent, a joiner or a selector.
fn is_mark(char: char) -> bool {
    match char {
        '\u{200c}' | '\u{200d}' | '\u{fe0e}' | '\u{fe0f}' => true,
        _ => CodePointSetData::new::<GraphemeExtend>().contains(char) && !is_invisible(char),
    }
}

fn is_invisible(char: char) -> bool {
    char.is_control()
        || matches!(char, '\u{fff9}'..='\u{fffc}')
        || CodePointSetData::new::<DefaultIgnorableCodePoint>().contains(char)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn scripts_and_emoji_keep_their_joiners() {
        for name in [
            "Claude Code",
            "نامه\u{200c}ها",
            "ශ්\u{200d}රී",
            "👩\u{200d}💻 Dev",
            "❤\u{fe0f} 1\u{fe0f}\u{20e3}",
            "Zoe\u{308}",
        ] {
            assert_eq!(readable(name, 80).as_deref(), Some(name));
        }
    }

    #[test]
    fn invisible_characters_are_removed() {
        for (name, shown) in [
            ("Cl\u{200d}au\u{ad}de\u{2060}", Some("Claude")),
            ("\u{202e}edualC", Some("edualC")),
            (" a\r\n\tb\u{a0}\u{2800} ", Some("a b")),
            ("\u{3164}\u{115f}\u{ffa0}", None),
            ("\u{feff}\u{200d}\u{fe0f}\u{e0041}\u{301}\u{2800}\0", None),
        ] {
            assert_eq!(readable(name, 80).as_deref(), shown, "{name:?}");
        }
        let piled = format!("a{}", "\u{301}".repeat(50));
        assert_eq!(readable(&piled, 80).unwrap().chars().count(), 5);
    }

    #[test]
    fn a_cut_is_marked_and_parts_no_character() {
        for (name, shown) in [
            ("abcde", "abcde"),
            ("abcdef", "abcd…"),
            ("abc def", "abc…"),
            ("abce\u{301}fg", "abc…"),
            ("ab👩\u{200d}💻cd", "ab…"),
        ] {
            assert_eq!(readable(name, 5).unwrap(), shown);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn json_keeps_its_meaning_when_it_is_made_visible(
            text in "(.|[\\\\\"\u{200d}\u{7f}\u{85}\u{2028}\u{202e}\u{e0041}\r\n]){0,24}",
        ) {
            let json = serde_json::to_string_pretty(&[&text]).unwrap();
            let shown = visible(&json);
            prop_assert!(!shown.contains(is_hidden));
            prop_assert_eq!(serde_json::from_str::<[String; 1]>(&shown).unwrap(), [text]);
        }

        #[test]
        fn the_result_is_bounded_and_stays_as_it_is(
            text in "(.|[ a\u{200d}\u{301}\u{202e}\u{3164}\n]){0,24}",
            longest in 1..16_usize,
        ) {
            if let Some(shown) = readable(&text, longest) {
                prop_assert!(shown.chars().count() <= longest);
                prop_assert!(!shown.starts_with(is_invisible));
                prop_assert_eq!(readable(&shown, longest), Some(shown));
            }
        }
    }
}
