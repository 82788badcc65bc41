//! Formats rows as columns for a terminal.

/// Formats `rows` under `headings`, with each column as wide as its widest cell.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut all = vec![headings.map(str::to_owned)];
    all.extend(rows);
    let mut widths = [0; N];
    for cells in &all {
        for (width, cell) in widths.iter_mut().zip(cells) {
            *width = cell.chars().count().max(*width);
        }
    }
    let mut text = String::new();
    for cells in &all {
        text += &row(cells.each_ref().map(String::as_str), widths);
    }
    text
}

/// Formats one line. Callers choose some of the text, so control characters become spaces.
pub fn row<const N: usize>(cells: [&str; N], widths: [usize; N]) -> String {
    let mut line = String::with_capacity(160);
    for (cell, width) in cells.into_iter().zip(widths) {
        for char in cell.chars() {
            line.push(if is_control(char) { ' ' } else { char });
        }
        let padding = width.saturating_sub(cell.chars().count()) + 2;
        line.extend(std::iter::repeat_n(' ', padding));
    }
    line.truncate(line.trim_end().len());
    line + "\n"
}

/// Whether a terminal would act on `char`. That includes the marks that reverse the direction of text.
fn is_control(char: char) -> bool {
    char.is_control() || matches!(char, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Names a user together with the agent that acts for them, as in `alice via ci/reviewer`.
pub fn acting(user: &str, actor: Option<&str>) -> String {
    match actor {
        Some(actor) => format!("{user} via {actor}"),
        None => user.to_owned(),
    }
}
