//! Columns for a terminal.

/// The rows under `headings`, each column as wide as its widest cell.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = [headings.map(str::to_owned)]
        .into_iter()
        .chain(rows)
        .collect();
    let widths = std::array::from_fn(|column| {
        rows.iter()
            .map(|row| row[column].chars().count())
            .max()
            .unwrap_or(0)
    });
    rows.iter()
        .map(|cells| row(cells.each_ref().map(String::as_str), widths))
        .collect()
}

/// One line. Callers choose some of the text, and must not drive the terminal.
pub fn row<const N: usize>(cells: [&str; N], widths: [usize; N]) -> String {
    let is_unsafe = |char: char| {
        char.is_control() || matches!(char, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    let mut line = String::with_capacity(160);
    for (cell, width) in cells.into_iter().zip(widths) {
        line.extend(
            cell.chars()
                .map(|char| if is_unsafe(char) { ' ' } else { char }),
        );
        line.extend(std::iter::repeat_n(
            ' ',
            width.saturating_sub(cell.chars().count()) + 2,
        ));
    }
    line.truncate(line.trim_end().len());
    line + "\n"
}
