//! Laying text out for people.

use std::fmt::Display;

/// Rows in aligned columns. The last column is never padded, so it may be long.
pub(crate) fn table<const N: usize>(
    head: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let rows: Vec<_> = [head.map(String::from)].into_iter().chain(rows).collect();
    let mut widths = [0; N];
    for (width, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
        widths.get_mut(width).into_iter().for_each(|width| *width = cell.chars().count().max(*width));
    }
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}   "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}

/// `a, b`, or `<none>` as kubectl has it.
pub(crate) fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    let items: Vec<_> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "<none>".into() } else { items.join(", ") }
}

/// `1 change`, `2 changes`.
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A heading and its indented lines after an empty one, or nothing if there are no lines.
pub(crate) fn section(heading: &str, lines: impl IntoIterator<Item = String>) -> Vec<String> {
    let lines: Vec<_> = lines.into_iter().map(|line| format!("  {line}")).collect();
    if lines.is_empty() { lines } else { [vec![String::new(), heading.into()], lines].concat() }
}
