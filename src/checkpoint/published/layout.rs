//! How the paths and axes of a user's tree correspond to those of a published model.

use crate::axis::Names;
use crate::axis_map::pattern::Pattern;
use crate::error::{Result, ensure};
use crate::store::text::quoted;

/// Where the leaves of a tree are in a [`Published`](super::Published) model.
///
/// Each rule replaces the beginning of a leaf's path, in whole segments, and the longest that fits
/// wins. `{layer}` stands for the number of a layer in a [`Stacked`](crate::Stacked) or a `Vec`.
/// Stored names are written as the [`AxisMap`](crate::checkpoint::AxisMap) has them, without a prefix
/// such as `transformer.`. A path that no rule fits is taken as it is.
///
/// Axes are matched by name, so transposes and fused dimensions need no rule.
///
/// ```
/// let layout = axtree::checkpoint::Layout::new()
///     .rename("tokens", "wte")
///     .rename("blocks.{layer}", "h.{layer}")
///     .split("blocks.{layer}.query", "h.{layer}.attn.c_attn", "qkv", 0)
///     .axis("attended", ["head", "head_dim"]);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Layout {
    rules: Vec<NameMapping>,
    /// An axis of the tree, and the stored axes whose product it is.
    pub(super) axes: Vec<(String, Vec<String>)>,
    /// The ending of some stored names, and the axes of those tensors.
    pub(super) stored_axes: Vec<(String, Vec<String>)>,
}

#[derive(Clone, Debug)]
struct NameMapping {
    path: String,
    stored: Vec<String>,
    share: Coverage,
}

/// How much of a leaf and of a tensor belong together.
#[derive(Clone, Debug)]
pub(super) enum Coverage {
    Whole,
    /// The leaf is this entry of an axis of the tensor.
    Entry(String, usize),
    /// The tensors follow each other along this axis of the leaf.
    Joined(String),
}

fn owned(names: &impl Names) -> Vec<String> {
    names.listed().unwrap_or(&[]).iter().map(|&name| name.into()).collect()
}

impl Layout {
    /// The layout in which each leaf is stored under its own path.
    pub fn new() -> Self {
        Self::default()
    }

    /// The leaves under `path` are stored under `stored`.
    pub fn rename(self, path: &str, stored: &str) -> Self {
        self.rule(path, &[stored], Coverage::Whole)
    }

    /// Each leaf under `path` is entry `index` along `axis` of its tensor under `stored`, as a query is
    /// of a fused `qkv`.
    pub fn split(self, path: &str, stored: &str, axis: &str, index: usize) -> Self {
        self.rule(path, &[stored], Coverage::Entry(axis.into(), index))
    }

    /// Each leaf under `path` is its tensors under all of `stored`, one after another along its `axis`.
    /// That axis takes up whatever axes of a tensor the leaf lacks, or has one entry for it.
    pub fn fuse(self, path: &str, stored: &[&str], axis: &str) -> Self {
        self.rule(path, stored, Coverage::Joined(axis.into()))
    }

    /// The tree's axis `name` is the stored axis `stored`, or several of them merged, slowest first. It
    /// holds for the tensors that have these.
    pub fn axis(mut self, name: &str, stored: impl Names) -> Self {
        self.axes.push((name.into(), owned(&stored)));
        self
    }

    /// The tensors whose names end with `ending` have these `axes`, slowest first, whatever an axis map says or if
    /// there is none. A stored dimension may be several of them. Their sizes are the leaf's, and one that the leaf
    /// lacks takes what is left. The longest ending that fits wins.
    ///
    /// ```
    /// let layout = axtree::checkpoint::Layout::new()
    ///     .stored_axes("c_attn.weight", ["embed", "qkv", "head", "head_dim"])
    ///     .split("blocks.{layer}.query", "h.{layer}.attn.c_attn", "qkv", 0);
    /// ```
    pub fn stored_axes(mut self, ending: &str, axes: impl Names) -> Self {
        self.stored_axes.push((ending.into(), owned(&axes)));
        self
    }

    fn rule(mut self, path: &str, stored: &[&str], share: Coverage) -> Self {
        self.rules.push(NameMapping {
            path: path.into(),
            stored: stored.iter().map(|&name| name.into()).collect(),
            share,
        });
        self
    }

    pub(super) fn parsed(&self) -> Result<Renames<'_>> {
        for (name, stored) in &self.axes {
            ensure!(!stored.is_empty(), InvalidArgument, "the layout names no stored axis for {}", quoted(name));
        }
        let mut renames = Vec::new();
        for rule in &self.rules {
            let (path, name) = (Pattern::parse(&rule.path)?, quoted(&rule.path));
            let stored = rule.stored.iter().map(|stored| Pattern::parse(stored)).collect::<Result<Vec<_>>>()?;
            ensure!(!stored.is_empty(), InvalidArgument, "the layout names no tensor for {name}");
            let alike = stored.iter().all(|stored| stored.stack_axes().eq(path.stack_axes()));
            ensure!(
                alike,
                InvalidArgument,
                "{name} and its stored names must have the same placeholders, in one order"
            );
            let is_first = renames.iter().all(|other: &Rename| other.path != path);
            ensure!(is_first, InvalidArgument, "the layout has two rules for {name}");
            let segments = if rule.path.is_empty() { 0 } else { rule.path.split('.').count() };
            renames.push(Rename { path, segments, stored, share: &rule.share });
        }
        // Of two as long, the one that spells a layer's number out goes first.
        renames.sort_by_key(|rename| (std::cmp::Reverse(rename.segments), rename.path.stack_axes().count()));
        Ok(Renames(renames))
    }
}

struct Rename<'a> {
    path: Pattern,
    segments: usize,
    stored: Vec<Pattern>,
    share: &'a Coverage,
}

/// The rules of a layout, in the order in which they are tried.
pub(super) struct Renames<'a>(Vec<Rename<'a>>);

impl<'a> Renames<'a> {
    /// The stored names of one layer of a leaf, given as `blocks.3.up.weight`.
    pub fn apply(&self, path: &str) -> (Vec<String>, &'a Coverage) {
        let segments: Vec<&str> = path.split('.').collect();
        let renamed = self.0.iter().find_map(|rename| {
            let (start, rest) = segments.split_at_checked(rename.segments)?;
            let layers = rename.path.matches(&start.join("."))?;
            let name = |stored: &Pattern| {
                let start = stored.name(&layers);
                [start.as_str()]
                    .iter()
                    .chain(rest)
                    .copied()
                    .filter(|part| !part.is_empty())
                    .collect::<Vec<_>>()
                    .join(".")
            };
            Some((rename.stored.iter().map(name).collect(), rename.share))
        });
        renamed.unwrap_or_else(|| (vec![path.into()], &Coverage::Whole))
    }
}
