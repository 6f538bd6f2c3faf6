//! The embedding layer.

use super::init::Init;
use crate::Tree;
use crate::array::operation;
use crate::axis::{Axis, Name, NameList};
use crate::error::{Result, ensure};
use crate::origin::Origin;
use crate::random::Key;
use crate::trace::NamedArray;

/// A table with one vector for each entry of an axis, such as each token id of a vocabulary.
///
/// ```
/// # use axtree::{nn::Embedding, prelude::*};
/// let weight = NamedArray::from_slice(&[1.0f32, 0.0, 0.0, 1.0, 2.0, 3.0], [("vocab", 3), ("embed", 2)])?;
/// let table = Embedding::new(weight, "vocab")?;
/// let x = table.forward(&NamedArray::from_slice(&[2], [("position", 1)])?)?;
/// assert_eq!(x.to_vec::<f32>()?, [2.0, 3.0]);
///
/// let logits = table.unembed(&x)?;
/// assert_eq!(format!("{logits:?}"), "f32[position=1, vocab=3]");
/// assert_eq!(logits.to_vec::<f32>()?, [2.0, 3.0, 13.0]);
///
/// let random = Embedding::init(("vocab", 3), ("embed", 2), &Key::new(0))?;
/// assert_eq!(random.weight.axes(), table.weight.axes());
/// # Ok::<(), axtree::Error>(())
/// ```
#[derive(Clone, Debug, Tree)]
pub struct Embedding {
    /// The table. [`init`](Self::init) puts the axis that is looked up first, and the embedding axis second.
    pub weight: NamedArray,
    #[tree(static)]
    rows: Name,
}

impl Embedding {
    /// Creates an f32 table with values from a normal distribution with a standard deviation of 0.02. See the example
    /// of [`Embedding`].
    #[track_caller]
    pub fn init(rows: impl Into<Axis>, embed: impl Into<Axis>, key: &Key) -> Result<Self> {
        Self::init_with(rows, embed, Init::Normal(0.02), key)
    }

    /// Creates an f32 table with values from the initializer `init`. The fan-in is the size of `embed`, as it is when
    /// [`unembed`](Self::unembed) uses the table as an output layer.
    ///
    /// # Errors
    ///
    /// The same as for [`Init::sample`].
    #[track_caller]
    pub fn init_with(rows: impl Into<Axis>, embed: impl Into<Axis>, init: Init, key: &Key) -> Result<Self> {
        let (rows, embed): (Axis, Axis) = (rows.into(), embed.into());
        let weight = operation("Embedding::init", || init.sample([embed], [rows], key))?;
        Ok(Self { weight, rows: rows.name })
    }

    /// Creates a layer from an existing table. `rows` names the axis of `weight` that ids index. See the example of
    /// [`Embedding`].
    #[track_caller]
    pub fn new(weight: NamedArray, rows: &str) -> Result<Self> {
        let _origin = Origin::enter_caller();
        let rows = weight.axis(rows).map_err(|error| error.during("Embedding::new"))?.name;
        Ok(Self { weight, rows })
    }

    /// Looks up the vector of each id. An id that is out of range gives a vector of NaN. See the example of
    /// [`Embedding`].
    ///
    /// # Errors
    ///
    /// Fails if `ids` are not integers, or if they have an axis with the name of an embedding axis.
    #[track_caller]
    pub fn forward(&self, ids: &NamedArray) -> Result<NamedArray> {
        operation("Embedding", || {
            let weight = &self.weight;
            // If the ids had an embedding axis, `take` would pair it with the table's and pick one number per vector.
            for axis in weight.ty().without(&[self.rows]) {
                ensure!(
                    !ids.ty().has(axis.name),
                    Axis,
                    "the ids {ids:?} have the axis `{}`, which is an embedding axis of the table {weight:?}; `rename` \
                     it in the ids",
                    axis.name
                );
            }
            weight.take(self.rows.as_str(), ids)
        })
    }

    /// Computes the dot product of `x` with every vector of the table. These are the logits of a model whose output
    /// weights are tied to its embedding. See the example of [`Embedding`].
    ///
    /// # Errors
    ///
    /// Fails if `x` lacks an embedding axis of the table or has it with another size, or if `x` already has the axis
    /// that ids index.
    #[track_caller]
    pub fn unembed(&self, x: &NamedArray) -> Result<NamedArray> {
        operation("Embedding::unembed", || {
            let (weight, rows) = (&self.weight, self.rows);
            ensure!(
                !x.ty().has(rows),
                Axis,
                "the input {x:?} already has `{rows}`, which the logits get from the table {weight:?}; `rename` it \
                 in the input"
            );
            let mut contracted = NameList::new();
            for axis in weight.ty().without(&[rows]) {
                ensure!(
                    x.axes().contains(&axis),
                    Axis,
                    "the input {x:?} lacks {axis}; it must have every embedding axis of the table {weight:?}"
                );
                contracted.push(axis.name);
            }
            x.contract(weight, &contracted)
        })
    }
}
