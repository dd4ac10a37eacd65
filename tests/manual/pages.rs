//! Links, and programs that are quoted.

use std::fs;

use crate::support::manual::blocks;
use crate::{path, read};

/// The files of a folder that end in this way, as paths from the top of the repository.
fn files(folder: &str, ending: &str) -> Vec<String> {
    let entries = fs::read_dir(path(folder)).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let wanted = names.filter(|name| name.ends_with(ending));
    wanted.map(|name| format!("{folder}/{name}")).collect()
}

fn pages() -> Vec<String> {
    let folders = ["docs", "docs/how-to", "docs/maintainers"];
    folders.map(|folder| files(folder, ".md")).concat()
}

fn prose(page: &str) -> String {
    page.split("```").step_by(2).collect()
}

fn links(page: &str) -> Vec<String> {
    let target = |rest: &str| rest.split_once(')').unwrap().0.to_owned();
    prose(page).split("](").skip(1).map(target).collect()
}

/// The anchors that GitHub gives a page's headings.
fn anchors(page: &str) -> Vec<String> {
    let anchor = |line: &str| {
        let heading = line.strip_prefix('#')?.trim_start_matches('#').trim();
        let mut anchor = heading.to_lowercase().replace(' ', "-");
        anchor.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
        Some(anchor)
    };
    prose(page).lines().filter_map(anchor).collect()
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut broken = Vec::new();
    for name in [files(".", ".md"), files("certs", ".md"), pages()].concat() {
        let page = path(&name);
        for link in links(&read(&name)) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = match file {
                "" => page.clone(),
                _ if file.contains("://") => continue,
                _ => page.parent().unwrap().join(file),
            };
            let has_anchor =
                || anchors(&fs::read_to_string(&target).unwrap()).contains(&anchor.into());
            if !(target.exists() && (anchor.is_empty() || has_anchor())) {
                broken.push(format!("{name}: {link}"));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_readme_lists_every_page() {
    let readme = read("README.md");
    let listed = links(readme.split_once("## The manual").unwrap().1);
    for page in pages() {
        assert!(listed.contains(&page), "{page}");
    }
}

#[test]
fn the_clients_page_shows_exactly_the_programs_that_are_run() {
    let page = read("docs/how-to/clients.md");
    for (language, ending) in [("python", ".py"), ("js", ".js")] {
        let programs = files("examples/clients", ending);
        let shown: Vec<_> = blocks(&page, language).collect();
        assert_eq!(shown.len(), programs.len(), "{language}");
        for program in programs {
            assert!(shown.contains(&&*read(&program)), "{program} differs");
        }
    }
}

#[test]
fn the_embedding_snippet_is_from_the_example() {
    let page = read("docs/how-to/install.md");
    let snippet = blocks(&page, "rust").next().unwrap();
    assert!(read("examples/embed.rs").contains(snippet));
}
