//! Compares the streaming readers with the standard's algorithm, applied to the whole stream at
//! once.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use proptest::prelude::*;
use proptest::sample::select;

use super::*;

/// Interprets a whole stream as the HTML standard describes it.
fn by_the_standard(stream: &[u8]) -> Vec<Event> {
    let text = String::from_utf8_lossy(stream);
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let mut lines: Vec<&str> = text.split('\n').collect();
    // Whatever follows the last line ending is not a line yet.
    lines.pop();
    let mut events = Vec::new();
    let mut event = Event::default();
    for line in lines {
        if line.is_empty() && event != Event::default() {
            events.push(std::mem::take(&mut event));
        }
        let (name, value) = line.split_once(':').unwrap_or((line, ""));
        let value = value.strip_prefix(' ').unwrap_or(value).to_owned();
        let is_number = !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_digit());
        match (name, &mut event.data) {
            ("data", Some(data)) => *data = format!("{data}\n{value}"),
            ("data", None) => event.data = Some(value),
            ("event", _) => event.kind = Some(value).filter(|kind| !kind.is_empty()),
            ("id", _) if !value.contains('\0') => event.id = Some(value),
            ("retry", _) if is_number => event.retry = value.parse().ok().or(event.retry),
            _ => {}
        }
    }
    events
}

fn any_stream() -> impl Strategy<Value = Vec<u8>> {
    let names = vec![
        "data",
        "data",
        "data",
        "id",
        "event",
        "retry",
        "",
        "",
        "",
        "Data",
        "datax",
        " data",
        "\u{feff}data",
        "\u{feff}retry",
        "\u{feff}",
        "a-long-unknown-name",
    ];
    let values: Vec<&[u8]> = vec![
        b"",
        b"",
        b":",
        b": ",
        b":  a ",
        b":12",
        b": +1",
        b": a:b",
        b":\0",
        b":\xff",
        b": \xc3\xa9",
    ];
    let endings = vec!["\n", "\r", "\r\n", "\n\n", "\r\r", "\r\n\r\n", ""];
    let line = (select(names), select(values), select(endings))
        .prop_map(|(name, value, ending)| [name.as_bytes(), value, ending.as_bytes()].concat());
    prop::collection::vec(line, 0..12).prop_map(|lines| lines.concat())
}

fn decode(stream: &[u8], chunk_size: usize, limit: usize) -> Result<Vec<Event>, ReadError> {
    let mut decoder = Decoder::new(limit);
    let mut events = Vec::new();
    for mut chunk in stream.chunks(chunk_size) {
        while let Some(event) = decoder.next_event(&mut chunk)? {
            events.push(event);
        }
    }
    Ok(events)
}

proptest! {
    #![proptest_config(crate::base::test_support::seeded())]

    #[test]
    fn a_stream_reads_as_the_standard_says_wherever_it_is_split(stream in any_stream(), size in 1..20_usize) {
        prop_assert_eq!(decode(&stream, size, 1000).unwrap(), by_the_standard(&stream));
    }

    #[test]
    fn the_position_is_between_events_only_after_a_blank_line(stream in "[a\r\n]{0,12}", size in 1..6_usize) {
        let mut position = Position::default();
        for chunk in stream.as_bytes().chunks(size) {
            position.advance(chunk);
        }
        let normalized = stream.replace("\r\n", "\n").replace('\r', "\n");
        prop_assert_eq!(position.is_between_events(), normalized.ends_with("\n\n") || !stream.contains('a'));
    }

    #[test]
    fn a_written_message_is_one_event_with_the_same_json(text in any::<String>(), space in "[ \r\n]{0,4}") {
        let value = serde_json::json!([text]);
        let events = parse(message(&format!("{space}[{space}{}]{space}", value[0])).as_bytes());
        prop_assert_eq!(events.len(), 1);
        let read: serde_json::Value = serde_json::from_str(events[0].message().unwrap()).unwrap();
        prop_assert_eq!(read, value);
    }
}

#[test]
fn the_limit_applies_to_each_event_and_not_to_comments() {
    let fitting = format!(": {}\ndata: 12345678\n\n", "x".repeat(100)).repeat(3);
    for size in [1, 1000] {
        assert_eq!(decode(fitting.as_bytes(), size, 8).unwrap().len(), 3);
        for too_large in ["data: 123456789", "id: 123456789", &"data\n".repeat(10)] {
            let outcome = decode(too_large.as_bytes(), size, 8);
            assert!(
                matches!(outcome, Err(ReadError::TooLarge(8))),
                "{too_large}"
            );
        }
    }
}

#[tokio::test]
async fn a_stream_gives_the_events_before_an_error_and_then_ends() {
    let chunks = [
        Ok(Bytes::from("data: a\r\rdata: b\r")),
        Ok(Bytes::from("\n\r\ndata: cut short")),
        Err("reset"),
        Ok(Bytes::from("\n\n")),
    ];
    let read: Vec<_> = events(stream::iter(chunks), 100).collect().await;
    let [Ok(first), Ok(second), Err(ReadError::Transport(cause))] = &read[..] else {
        panic!("{read:?}");
    };
    assert_eq!(first.message(), Some("a"));
    assert_eq!(second.message(), Some("b"));
    assert_eq!(cause.to_string(), "reset");
}
