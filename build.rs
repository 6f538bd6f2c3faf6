//! Generates the list of built-in axis maps, so that adding an architecture only takes a new TOML file.

use std::path::Path;
use std::{env, fs, io};

const FOLDER: &str = "src/axis_map/shipped";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={FOLDER}");
    let mut names = Vec::new();
    for entry in fs::read_dir(FOLDER)? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        names.extend(file.strip_suffix(".toml").filter(|name| !name.starts_with('.')).map(String::from));
    }
    names.sort();
    let entry = |name: &String| {
        format!("({name:?}, include_str!(concat!(env!(\"CARGO_MANIFEST_DIR\"), \"/{FOLDER}/{name}.toml\"))),\n")
    };
    let output = env::var_os("OUT_DIR").ok_or_else(|| io::Error::other("OUT_DIR is not set; build with cargo"))?;
    fs::write(Path::new(&output).join("shipped.rs"), format!("&[\n{}]", names.iter().map(entry).collect::<String>()))
}
