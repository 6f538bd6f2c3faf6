//! The options of `axtree resize` that change a classifier's labels by name.

use axtree::checkpoint::Resize;

#[derive(clap::Args)]
#[group(skip)]
pub struct LabelArguments {
    /// Keep only the labels with these names, in this order; write \, for a comma inside a name
    #[arg(long, group = "changes", value_name = "NAME,NAME")]
    keep_labels: Vec<String>,
    /// Add labels with these names, after the labels that are kept
    #[arg(long, group = "changes", value_name = "NAME,NAME")]
    add_labels: Vec<String>,
}

/// Splits each of `lists` at its unescaped commas.
fn split_names(lists: &[String]) -> Vec<String> {
    let mut names = Vec::new();
    for list in lists {
        // An argument cannot contain a NUL, so NUL can stand in for the escaped commas while the list is split.
        let protected = list.replace("\\,", "\0");
        names.extend(protected.split(',').map(|name| name.trim().replace('\0', ",")));
    }
    names
}

impl LabelArguments {
    pub fn add_to(&self, request: Resize) -> Resize {
        let request = request.add_labels(split_names(&self.add_labels));
        if self.keep_labels.is_empty() { request } else { request.keep_labels(split_names(&self.keep_labels)) }
    }
}
