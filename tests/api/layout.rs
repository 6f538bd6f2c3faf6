//! The modules stand in the order that `docs/design.md` gives, so there is no cycle among them.

use std::path::{Path, PathBuf};

fn sources(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => path.extension().filter(|extension| *extension == "rs").map(|_| path.into()).into_iter().collect(),
    }
}

#[test]
fn a_module_imports_only_what_stands_after_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let design = std::fs::read_to_string(root.join("docs/design.md")).unwrap();
    let rows =
        design.lines().skip_while(|line| !line.starts_with("| modules")).take_while(|line| line.starts_with('|'));
    let order: Vec<&str> =
        rows.skip(2).flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2)).collect();

    let (mut imports, mut upward) = (0, Vec::new());
    for file in sources(&root.join("src")) {
        let module = file.strip_prefix(root.join("src")).unwrap().iter().next().unwrap();
        let module = module.to_str().unwrap().trim_end_matches(".rs");
        if ["lib", "manual", "bin"].contains(&module) {
            continue;
        }
        let rank = order.iter().position(|name| *name == module).unwrap_or_else(|| panic!("`{module}` is not listed"));
        let text = std::fs::read_to_string(&file).unwrap();
        for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
            for path in line.split("crate::").skip(1) {
                let name = path.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
                // What the root re-exports would hide its module. The derive macro has none.
                let allowed = order[rank..].contains(&name) || ["Tree", "__private"].contains(&name);
                imports += 1;
                upward.extend((!allowed).then(|| format!("{}: {}", file.display(), line.trim())));
            }
        }
    }
    assert!(imports > 100 && upward.is_empty(), "{upward:#?}");
}
