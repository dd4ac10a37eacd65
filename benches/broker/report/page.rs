//! Keeps results up to date in a Markdown page, leaving its prose alone.

use std::fs;
use std::path::Path;

use crate::Result;

/// Replaces what stands between `<!-- name -->` and `<!-- /name -->`, or appends such a section.
pub fn update(path: &Path, name: &str, content: &str) -> Result<()> {
    let page = if path.try_exists()? {
        fs::read_to_string(path)?
    } else {
        String::new()
    };
    let (start, end) = (format!("<!-- {name} -->"), format!("<!-- /{name} -->"));
    let section = format!("{start}\n{content}{end}");
    let around = page
        .split_once(&start)
        .and_then(|(before, rest)| Some((before, rest.split_once(&end)?.1)));
    let page = match around {
        Some((before, after)) => format!("{before}{section}{after}"),
        None => format!("{page}\n{section}\n"),
    };
    Ok(fs::write(path, page)?)
}
