//! How the paths and axes of a user's tree map to the tensors of a published model.

use crate::axis::Names;
use crate::axis_map::pattern::Pattern;
use crate::error::{Result, ensure};
use crate::store::text::quoted;

/// Maps the leaves of a tree to the tensors of a [`Published`](super::Published) model.
///
/// Each rule replaces a prefix of a leaf's path, in whole segments, and the longest matching prefix wins. `{layer}`
/// matches the number of a layer in a [`Stacked`](crate::Stacked) or a `Vec`. Write stored names as the
/// [`AxisMap`](crate::checkpoint::AxisMap) does, without a model prefix such as `transformer.`. A path that matches no
/// rule is used as the stored name.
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
///
/// The example of [`Published`](super::Published) loads a tree through a layout.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Layout {
    rules: Vec<NameMapping>,
    /// Each pair is an axis of the tree, and the stored axes that are merged to form it.
    pub(super) axes: Vec<(String, Vec<String>)>,
    /// Each pair is a suffix of stored names, and the axes of the tensors that have that suffix.
    pub(super) stored_axes: Vec<(String, Vec<String>)>,
}

/// One rule of a layout, as the user wrote it.
#[derive(Clone, Debug)]
struct NameMapping {
    path: String,
    stored: Vec<String>,
    coverage: Coverage,
}

/// How much of a tensor a leaf corresponds to.
#[derive(Clone, Debug)]
pub(super) enum Coverage {
    /// The leaf is the whole tensor.
    Whole,
    /// The leaf is the slice at this index along this axis of the tensor.
    Entry(String, usize),
    /// The leaf is the concatenation of several tensors along this axis of the leaf.
    Joined(String),
}

fn owned(names: &impl Names) -> Vec<String> {
    names.listed().unwrap_or(&[]).iter().map(|&name| name.into()).collect()
}

impl Layout {
    /// A layout with no rules, in which each leaf is stored under its path.
    pub fn new() -> Self {
        Self::default()
    }

    /// Maps the leaves under `path` to the tensors under `stored`.
    pub fn rename(self, path: &str, stored: &str) -> Self {
        self.rule(path, &[stored], Coverage::Whole)
    }

    /// Maps each leaf under `path` to one slice of its tensor under `stored`: the slice at `index` along `axis`. Use it
    /// to take the query out of a fused `qkv` tensor, for example.
    pub fn split(self, path: &str, stored: &str, axis: &str, index: usize) -> Self {
        self.rule(path, &[stored], Coverage::Entry(axis.into(), index))
    }

    /// Maps each leaf under `path` to the concatenation of its tensors under each of `stored`, along the leaf's `axis`.
    ///
    /// Any axes of a tensor that the leaf lacks are merged into `axis`. A tensor with no such axes contributes one
    /// entry.
    pub fn fuse(self, path: &str, stored: &[&str], axis: &str) -> Self {
        self.rule(path, stored, Coverage::Joined(axis.into()))
    }

    /// Declares that the tree's axis `name` is the stored axis `stored`, or several stored axes merged, slowest first.
    /// The rule applies to every tensor that has those stored axes.
    pub fn axis(mut self, name: &str, stored: impl Names) -> Self {
        self.axes.push((name.into(), owned(&stored)));
        self
    }

    /// Names the `axes` of the tensors whose names end with `ending`, slowest first. This overrides the axis map, and
    /// also works when there is none. The longest matching ending wins.
    ///
    /// One stored dimension may be the product of several axes. Their sizes are taken from the leaf. One axis may be
    /// missing from the leaf, and its size is then inferred from the tensor.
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

    fn rule(mut self, path: &str, stored: &[&str], coverage: Coverage) -> Self {
        self.rules.push(NameMapping {
            path: path.into(),
            stored: stored.iter().map(|&name| name.into()).collect(),
            coverage,
        });
        self
    }

    /// Validates and parses the rules.
    pub(super) fn parsed(&self) -> Result<ParsedRules<'_>> {
        for (name, stored) in &self.axes {
            ensure!(
                !stored.is_empty(),
                InvalidArgument,
                "the layout names no stored axis for {}; give `Layout::axis` at least one",
                quoted(name)
            );
        }
        let mut renames = Vec::new();
        for rule in &self.rules {
            let (path, name) = (Pattern::parse(&rule.path)?, quoted(&rule.path));
            let stored = rule.stored.iter().map(|stored| Pattern::parse(stored)).collect::<Result<Vec<_>>>()?;
            ensure!(
                !stored.is_empty(),
                InvalidArgument,
                "the layout names no tensor for {name}; give `Layout::fuse` at least one"
            );
            let same_placeholders = stored.iter().all(|stored| stored.stack_axes().eq(path.stack_axes()));
            ensure!(
                same_placeholders,
                InvalidArgument,
                "{name} and its stored names must have the same placeholders, such as `{{layer}}`, in the same order"
            );
            let is_first = renames.iter().all(|earlier: &ParsedRule| earlier.path != path);
            ensure!(is_first, InvalidArgument, "the layout has two rules for {name}; remove one");
            let segments = if rule.path.is_empty() { 0 } else { rule.path.split('.').count() };
            renames.push(ParsedRule { path, segments, stored, coverage: &rule.coverage });
        }
        // The longest rule is tried first. Among rules of equal length, an explicit layer number beats a placeholder.
        renames.sort_by_key(|rename| (std::cmp::Reverse(rename.segments), rename.path.stack_axes().count()));
        Ok(ParsedRules(renames))
    }
}

/// A rule whose patterns have been parsed. `segments` is the number of segments in `path`.
struct ParsedRule<'a> {
    path: Pattern,
    segments: usize,
    stored: Vec<Pattern>,
    coverage: &'a Coverage,
}

/// The rules of a layout, in the order in which they are tried.
pub(super) struct ParsedRules<'a>(Vec<ParsedRule<'a>>);

impl<'a> ParsedRules<'a> {
    /// The stored names for one layer of a leaf, whose `path` has the form `blocks.3.up.weight`.
    pub fn apply(&self, path: &str) -> (Vec<String>, &'a Coverage) {
        let segments: Vec<&str> = path.split('.').collect();
        let renamed = self.0.iter().find_map(|rename| {
            let (prefix, suffix) = segments.split_at_checked(rename.segments)?;
            let layers = rename.path.matches(&prefix.join("."))?;
            let name = |stored: &Pattern| {
                let stored_prefix = stored.name(&layers);
                let segments = std::iter::once(stored_prefix.as_str()).chain(suffix.iter().copied());
                segments.filter(|segment| !segment.is_empty()).collect::<Vec<_>>().join(".")
            };
            Some((rename.stored.iter().map(name).collect(), rename.coverage))
        });
        renamed.unwrap_or_else(|| (vec![path.into()], &Coverage::Whole))
    }
}
