//! The layers in `docs/architecture.md` are the layers in the imports.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// The modules in the first column of the page's first table, from the top.
fn documented() -> Vec<&'static str> {
    let lines = include_str!("../../docs/architecture.md").lines();
    let rows = lines.skip_while(|line| !line.starts_with('|')).take_while(|l| l.starts_with('|'));
    rows.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2)).collect()
}

fn files(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

/// What follows each `crate::` in a file, leaving out comments and tests.
fn imports(file: &Path) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code: String = code.take_while(|line| !line.ends_with("mod tests {")).collect();
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        let listed = path.strip_prefix('{').map(|list| list.split('}').next().unwrap());
        for name in listed.map_or(vec![path], |list| list.split(',').collect()) {
            let first = name.trim().split(|c: char| !c.is_alphanumeric() && c != '_').next();
            names.extend(first.filter(|name| !name.is_empty()).map(String::from));
        }
    }
    names
}

#[test]
fn each_module_imports_only_those_below_it() {
    let (layers, mut found) = (documented(), BTreeSet::new());
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let path = entry.unwrap().path();
        let module = path.file_stem().unwrap().to_str().unwrap().to_owned();
        if module == "lib" || module == "loom_models" {
            continue;
        }
        let level = layers.iter().position(|&layer| layer == module);
        let allowed = &layers[level.unwrap_or_else(|| panic!("{module} is not documented"))..];
        let is_test = |file: &PathBuf| {
            file.ends_with("tests.rs") || file.parent().unwrap().ends_with("tests")
        };
        for file in files(path).into_iter().filter(|file| !is_test(file)) {
            for import in imports(&file) {
                assert!(allowed.contains(&&*import), "{} imports {import}", file.display());
            }
        }
        found.insert(module);
    }
    assert_eq!(found.len(), layers.len(), "{layers:?} are documented, and {found:?} exist");
}
