//! The shape of the sources: the modules stand in the order that `docs/design.md` gives, and no files
//! import each other in a cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// A path from the crate's root, as in `["trace", "grad", "rules"]`.
type ModulePath = Vec<String>;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        Err(_) => path.extension().filter(|extension| *extension == "rs").map(|_| path.into()).into_iter().collect(),
    }
}

/// The code of each of the library's files, without comments and tests.
fn sources() -> BTreeMap<ModulePath, String> {
    let read = |file: PathBuf| {
        let relative = file.strip_prefix(root().join("src")).unwrap().with_extension("");
        let module = relative.iter().map(|part| part.to_str().unwrap().to_owned()).filter(|part| part != "mod");
        let text = std::fs::read_to_string(&file).unwrap();
        let lines = text.split("#[cfg(test)]\nmod ").next().unwrap().lines();
        (module.collect(), lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n"))
    };
    let mut sources: BTreeMap<ModulePath, String> = files_under(&root().join("src")).into_iter().map(read).collect();
    sources.retain(|module, _| !["lib", "manual", "bin"].contains(&&*module[0]));
    sources
}

/// The paths that `text` begins with: one for `a::b`, and two for `a::{b, c::d}`.
fn leading_paths(text: &mut &str) -> Vec<ModulePath> {
    *text = text.trim_start();
    if let Some(rest) = text.strip_prefix('{') {
        let mut paths = Vec::new();
        *text = rest;
        loop {
            paths.extend(leading_paths(text));
            let end = text.find([',', '}']).unwrap();
            let is_last = text[end..].starts_with('}');
            *text = &text[end + 1..];
            if is_last {
                return paths;
            }
        }
    }
    let (name, rest) = text.split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len()));
    *text = rest.strip_prefix("::").unwrap_or(rest);
    let tails = if rest.starts_with("::") { leading_paths(text) } else { Vec::new() };
    match (name, tails.is_empty()) {
        ("", _) => Vec::new(),
        (_, true) => vec![vec![name.into()]],
        (_, false) => tails.into_iter().map(|tail| [vec![name.into()], tail].concat()).collect(),
    }
}

/// What a file names in other files, from the crate's root, each with whether it only passes that on.
fn mentions(module: &ModulePath, code: &str, sources: &BTreeMap<ModulePath, String>) -> Vec<(ModulePath, bool)> {
    let (mut found, mut rest) = (Vec::new(), code);
    while let Some(start) = rest.find(|c: char| c.is_alphabetic() || c == '_') {
        let before = &code[..code.len() - rest.len() + start];
        let is_export = ["pub use ", "pub(crate) use ", "pub(super) use "].iter().any(|words| before.ends_with(words));
        rest = &rest[start..];
        for path in leading_paths(&mut rest).into_iter().filter(|path| path.len() > 1) {
            let ups = path.iter().take_while(|part| *part == "super").count();
            let absolute = match &*path[0] {
                "crate" => path[1..].to_vec(),
                _ => [&module[..module.len() - ups], &path[ups..]].concat(),
            };
            if path[0] == "crate" || ups > 0 || sources.contains_key(&absolute[..=module.len()]) {
                found.push((absolute, is_export));
            }
        }
    }
    found
}

/// For each file, the files that define what it uses.
fn imports() -> BTreeMap<ModulePath, BTreeSet<ModulePath>> {
    let sources = sources();
    let mentioned: BTreeMap<_, _> =
        sources.iter().map(|(module, code)| (module, mentions(module, code, &sources))).collect();
    let defining_file = |path: &ModulePath| {
        let mut path = path.clone();
        loop {
            let depth = (1..=path.len()).rev().find(|&depth| sources.contains_key(&path[..depth]))?;
            let file = path[..depth].to_vec();
            match mentioned[&file].iter().find(|(exported, is_export)| *is_export && exported.last() == path.get(depth))
            {
                Some((exported, _)) if *exported != path => path = exported.clone(),
                _ => return Some(file),
            }
        }
    };
    let of_file = |(module, paths): (&&ModulePath, &Vec<(ModulePath, bool)>)| {
        let used = paths.iter().filter(|(_, is_export)| !is_export).filter_map(|(path, _)| defining_file(path));
        ((*module).clone(), used.filter(|file| file != *module).collect())
    };
    mentioned.iter().map(of_file).collect()
}

#[test]
fn a_module_imports_only_modules_below_it() {
    let design = std::fs::read_to_string(root().join("docs/design.md")).unwrap();
    let rows =
        design.lines().skip_while(|line| !line.starts_with("| modules")).take_while(|line| line.starts_with('|'));
    let order: Vec<&str> =
        rows.skip(2).flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2)).collect();

    let (sources, mut imports, mut upward) = (sources(), 0, Vec::new());
    for (module, code) in &sources {
        let rank =
            order.iter().position(|name| *name == module[0]).unwrap_or_else(|| panic!("{module:?} is not listed"));
        for (path, _) in mentions(module, code, &sources) {
            // What the root re-exports would hide its module. The derive macro has none.
            let is_allowed = order[rank..].contains(&&*path[0]) || ["Tree", "__private"].contains(&&*path[0]);
            imports += 1;
            upward.extend((!is_allowed).then(|| format!("{} imports {}", module.join("/"), path.join("::"))));
        }
    }
    assert!(imports > 1000 && upward.is_empty(), "{upward:#?}");
}

#[test]
fn no_files_import_each_other_in_a_cycle() {
    let mut imports = imports();
    assert!(imports[&["exec", "program"].map(String::from)[..]].contains(&["ir", "primitive"].map(String::from)[..]));
    // Whatever imports nothing that is left, or is imported by nothing that is left, is in no cycle.
    loop {
        let (before, imported): (BTreeSet<_>, BTreeSet<_>) =
            (imports.keys().cloned().collect(), imports.values().flatten().cloned().collect());
        imports.retain(|file, used| {
            used.retain(|other| before.contains(other) && other[0] == file[0]);
            !used.is_empty() && imported.contains(file)
        });
        if imports.len() == before.len() {
            break;
        }
    }
    let describe = |(file, used): (&ModulePath, &BTreeSet<ModulePath>)| {
        format!(
            "{} imports {}",
            file.join("/"),
            used.iter().map(|other| other.join("/")).collect::<Vec<_>>().join(", ")
        )
    };
    assert!(imports.is_empty(), "{:#?}", imports.iter().map(describe).collect::<Vec<_>>());
}

#[test]
fn no_private_type_shares_its_name_with_another_type() {
    let sources = sources();
    // For each name: the files that define such a type, and whether that one is `pub`.
    let mut definitions: BTreeMap<&str, Vec<(String, bool)>> = BTreeMap::new();
    for (module, code) in &sources {
        for line in code.lines() {
            let declaration = line.trim_start_matches("pub(crate) ").trim_start_matches("pub(super) ");
            let mut words = declaration.trim_start_matches("pub ").split(|c: char| !c.is_alphanumeric());
            if let (Some("struct" | "enum" | "trait" | "type"), Some(name)) = (words.next(), words.next()) {
                definitions.entry(name).or_default().push((module.join("/"), line.starts_with("pub ")));
            }
        }
    }
    assert!(definitions.len() > 400);
    definitions.retain(|_, types| types.len() > 1 && types.iter().any(|(_, is_public)| !is_public));
    assert!(definitions.is_empty(), "{definitions:#?}");
}

/// The name and the signature of each public function of `code` that can fail, and the line above it.
fn fallible_functions(code: &str) -> impl Iterator<Item = (&str, &str, &str)> {
    code.match_indices("pub fn ").filter_map(|(start, keyword)| {
        let signature = code[start + keyword.len()..].split('{').next()?;
        let above = code[..start].trim_end().lines().last()?.trim();
        signature.contains("-> Result<").then(|| (signature.split(['(', '<']).next().unwrap(), signature, above))
    })
}

#[test]
fn every_operation_tracks_its_caller_and_every_method_chains() {
    let (sources, mut checked, mut faults) = (sources(), 0, Vec::new());
    let chain = &sources[&["array", "chain"].map(String::from)[..]];
    for (module, code) in sources.iter().filter(|(module, _)| ["array", "nn", "random"].contains(&&*module[0])) {
        for (name, signature, above) in fallible_functions(code) {
            let is_method = module[0] == "array" && code.contains("impl NamedArray") && signature.contains("&self");
            let chains = !is_method || name.starts_with('$') || chain.contains(&format!(" {name}["));
            checked += 1;
            faults.extend((!chains).then(|| format!("`{name}` is not in `Chain`")));
            faults.extend((above != "#[track_caller]").then(|| format!("`{name}` lacks `#[track_caller]`")));
        }
    }
    assert!(checked > 80 && faults.is_empty(), "{faults:#?}");
}
