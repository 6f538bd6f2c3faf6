//! The files of `torch.save`, such as `pytorch_model.bin`, read as if they were safetensors. Nothing in them is run.

mod container;
mod machine;
mod names;

use container::{ContainerFormat, Storages, storage_name};
use machine::{ObjectId, Pickle, PickleObject, damaged};
use names::Global;
use serde_json::Value;

use super::header::{Header, HeaderMetadata, MAX_RANK, MAX_TENSORS, StoredTensor, TensorHeader};
use super::span::Span;
use super::strided;
use super::text::{quoted, shown};
use crate::error::{Result, bail, ensure, err};

const MAX_DEPTH: usize = 16;
/// The bytes of all names and plain values, with one more for each. One object may stand in many places.
const MAX_TEXT_BYTES: usize = 16_000_000;
/// Tensors that share a storage, or repeat elements by a stride of 0, are each written in full. So they may come to this
/// many times the size of the file, beyond a first allowance.
const MAX_EXPANSION: u64 = 64;
const FREE_BYTES: u64 = 1 << 30;

/// The tensors of a file, or `None` if it is not of `torch.save`.
pub(super) fn read(file: &Span) -> Result<Option<Header>> {
    let Some(form) = ContainerFormat::of(&file.part(0, file.len().min(32)).read()?) else { return Ok(None) };
    let header = list(file, form).map_err(|error| error.context(shown(file.path())));
    // A file that is being written looks damaged, so this cause goes first.
    file.check_unchanged().and(header).map(Some)
}

fn list(file: &Span, form: ContainerFormat) -> Result<Header> {
    let (pickle, storages) = form.read(file)?;
    let mut listing =
        StateDict { pickle: &pickle, storages, tensors: Vec::new(), values: HeaderMetadata::new(), text_bytes: 0 };
    ensure!(
        matches!(pickle.get(pickle.root), PickleObject::Dict(_) | PickleObject::List(_)),
        Checkpoint,
        "its pickle is one value with no name; save a dict of tensors, such as a `state_dict()`"
    );
    listing.add(pickle.root, "", 0)?;
    let StateDict { tensors, values: mut metadata, .. } = listing;
    ensure!(!tensors.is_empty(), Checkpoint, "its pickle holds no tensors");
    let total = tensors.iter().map(|tensor| tensor.data.len()).fold(0, u64::saturating_add);
    ensure!(
        total.saturating_sub(FREE_BYTES) / MAX_EXPANSION <= file.len(),
        Checkpoint,
        "its tensors repeat their storages up to {total} bytes, and the limit is {MAX_EXPANSION} times the file's size"
    );
    // transformers 4 loads no safetensors without this.
    metadata.insert("format".into(), "pt".into());
    Ok(Header { file: file.clone(), metadata: Some(metadata), tensors, is_pickle: true })
}

/// The contents of nested containers, under names with dots between their keys.
struct StateDict<'a> {
    pickle: &'a Pickle,
    storages: Storages,
    tensors: Vec<StoredTensor>,
    /// The numbers and texts among them.
    values: HeaderMetadata,
    text_bytes: usize,
}

impl StateDict<'_> {
    fn spend(&mut self, text: &str) -> Result<()> {
        self.text_bytes += text.len() + 1;
        ensure!(
            self.text_bytes <= MAX_TEXT_BYTES && self.tensors.len() + self.values.len() < MAX_TENSORS,
            Checkpoint,
            "it has more than the limit of {MAX_TENSORS} tensors and values, or of {MAX_TEXT_BYTES} bytes of names"
        );
        Ok(())
    }

    fn plain(&self, id: ObjectId) -> Option<String> {
        match self.pickle.get(id) {
            PickleObject::Text(text) => Some(text.clone()),
            PickleObject::Int(number) => Some(number.to_string()),
            PickleObject::Float(number) => Some(format!("{number:?}")),
            PickleObject::Bool(truth) => Some(truth.to_string()),
            PickleObject::Global(Global::Type(dtype)) => Some(dtype.to_string()),
            _ => None,
        }
    }

    fn add(&mut self, id: ObjectId, name: &str, depth: usize) -> Result<()> {
        ensure!(depth <= MAX_DEPTH, Checkpoint, "its containers are nested deeper than the limit, {MAX_DEPTH}");
        self.spend(name)?;
        let inner = |key: String| if depth == 0 { key } else { format!("{name}.{key}") };
        match self.pickle.get(id) {
            PickleObject::None => {}
            PickleObject::List(items) => {
                for (number, &item) in items.iter().enumerate() {
                    self.add(item, &inner(number.to_string()), depth + 1)?;
                }
            }
            PickleObject::Dict(items) => {
                for pair in items.chunks_exact(2) {
                    let key = self.plain(pair[0]).ok_or_else(|| damaged("a key is neither a text nor a number"))?;
                    self.add(pair[1], &inner(key), depth + 1)?;
                }
            }
            &PickleObject::Tensor { arguments, has_dtype } => {
                let tensor = self.tensor(name, arguments, has_dtype).map_err(|error| error.context(quoted(name)))?;
                self.tensors.push(tensor);
            }
            _ => {
                let Some(text) = self.plain(id) else {
                    bail!(Checkpoint, "{} is neither a tensor nor a plain value", quoted(name));
                };
                self.spend(&text)?;
                self.values.insert(name.into(), Value::from(text));
            }
        }
        Ok(())
    }

    fn tensor(&self, name: &str, arguments: ObjectId, has_dtype: bool) -> Result<StoredTensor> {
        let (pickle, wrong) = (self.pickle, || damaged("the tensor has no storage, offset, shape and strides"));
        let Some(&[storage, offset, shape, strides, ref rest @ ..]) = pickle.list(arguments) else {
            return Err(wrong());
        };
        let &PickleObject::Storage(storage) = pickle.get(storage) else { return Err(wrong()) };
        let (key, storage_type) = storage_name(pickle, storage)?;
        // Whether it needs a gradient, and its hooks, come first.
        let mut rest = rest.iter().skip(2).map(|&id| pickle.get(id));
        let dtype = match has_dtype.then(|| rest.next()) {
            None => storage_type,
            Some(Some(&PickleObject::Global(Global::Type(dtype)))) => dtype,
            Some(_) => return Err(wrong()),
        };
        ensure!(
            !matches!(rest.next(), Some(PickleObject::Dict(flags)) if !flags.is_empty()),
            Checkpoint,
            "it is a negated or conjugated view; save `tensor.resolve_neg().resolve_conj()`"
        );
        let sizes = |id: ObjectId| {
            let items = pickle.list(id).ok_or_else(wrong)?;
            ensure!(items.len() <= MAX_RANK, Checkpoint, "it has more dimensions than the limit, {MAX_RANK}");
            items.iter().map(|&item| pickle.size(item).ok_or_else(wrong)).collect::<Result<Vec<usize>>>()
        };
        let (entry, strides) = (TensorHeader { name: name.into(), dtype, shape: sizes(shape)? }, sizes(strides)?);
        let storage =
            self.storages.get(key).ok_or_else(|| err!(Checkpoint, "its storage {} is missing", quoted(key)))?;
        let data = strided::view(storage, &entry, pickle.size(offset).ok_or_else(wrong)?, &strides)?;
        Ok(StoredTensor { entry, data })
    }
}
