//! Reading the files of `torch.save`, such as `pytorch_model.bin`, as if they were safetensors. No code in them is run.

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
/// The limit on the total bytes of all names and plain values, plus one for each. It is needed because a small pickle
/// can refer to one object many times.
const MAX_TEXT_BYTES: usize = 16_000_000;
/// Tensors that share a storage, or that repeat elements with a stride of 0, are each written in full. Their total size
/// is limited to this many times the size of the file, plus [`FREE_BYTES`].
const MAX_EXPANSION: u64 = 64;
const FREE_BYTES: u64 = 1 << 30;

/// Lists the tensors of a file, or returns `None` if `torch.save` did not write it.
pub(super) fn read(file: &Span) -> Result<Option<Header>> {
    let Some(format) = ContainerFormat::of(&file.part(0, file.len().min(32)).read()?) else { return Ok(None) };
    let header = list_tensors(file, format).map_err(|error| error.context(shown(file.path())));
    // A file that is still being written looks corrupt, so a change to the file is reported first.
    file.check_unchanged().and(header).map(Some)
}

fn list_tensors(file: &Span, format: ContainerFormat) -> Result<Header> {
    let (pickle, storages) = format.read(file)?;
    let mut state_dict =
        StateDict { pickle: &pickle, storages, tensors: Vec::new(), values: HeaderMetadata::new(), text_bytes: 0 };
    ensure!(
        matches!(pickle.get(pickle.root), PickleObject::Dict(_) | PickleObject::List(_)),
        Checkpoint,
        "the pickle holds a single unnamed value; save a dict of tensors instead, such as a `state_dict()`"
    );
    state_dict.add(pickle.root, "", 0)?;
    let StateDict { tensors, values: mut metadata, .. } = state_dict;
    ensure!(!tensors.is_empty(), Checkpoint, "the pickle holds no tensors");
    let total = tensors.iter().map(|tensor| tensor.data.len()).fold(0, u64::saturating_add);
    ensure!(
        total.saturating_sub(FREE_BYTES) / MAX_EXPANSION <= file.len(),
        Checkpoint,
        "the tensors reuse their storages so often that they would take {total} bytes, but the limit is \
         {MAX_EXPANSION} times the file's size"
    );
    // transformers 4 does not load safetensors without this entry.
    metadata.insert("format".into(), "pt".into());
    Ok(Header { file: file.clone(), metadata: Some(metadata), tensors, is_pickle: true })
}

/// The flattened contents of nested containers. Each name joins the keys that lead to it with dots.
struct StateDict<'a> {
    pickle: &'a Pickle,
    storages: Storages,
    tensors: Vec<StoredTensor>,
    /// The numbers and strings that are stored beside the tensors.
    values: HeaderMetadata,
    text_bytes: usize,
}

impl StateDict<'_> {
    /// Counts a name or a value against the limits.
    fn count_text(&mut self, text: &str) -> Result<()> {
        self.text_bytes += text.len() + 1;
        ensure!(
            self.text_bytes <= MAX_TEXT_BYTES && self.tensors.len() + self.values.len() < MAX_TENSORS,
            Checkpoint,
            "the pickle exceeds the limit of {MAX_TENSORS} tensors and values, or the limit of {MAX_TEXT_BYTES} bytes \
             of names"
        );
        Ok(())
    }

    /// The text of a string, a number, a bool or a dtype.
    fn scalar_text(&self, id: ObjectId) -> Option<String> {
        match self.pickle.get(id) {
            PickleObject::Text(text) => Some(text.clone()),
            PickleObject::Int(number) => Some(number.to_string()),
            PickleObject::Float(number) => Some(format!("{number:?}")),
            PickleObject::Bool(truth) => Some(truth.to_string()),
            PickleObject::Global(Global::Type(dtype)) => Some(dtype.to_string()),
            _ => None,
        }
    }

    /// Adds the object `id` under `name`, and recurses if it is a container.
    fn add(&mut self, id: ObjectId, name: &str, depth: usize) -> Result<()> {
        ensure!(
            depth <= MAX_DEPTH,
            Checkpoint,
            "the pickle's containers are nested deeper than the limit, {MAX_DEPTH}"
        );
        self.count_text(name)?;
        let child_name = |key: String| if depth == 0 { key } else { format!("{name}.{key}") };
        match self.pickle.get(id) {
            PickleObject::None => {}
            PickleObject::List(items) => {
                for (number, &item) in items.iter().enumerate() {
                    self.add(item, &child_name(number.to_string()), depth + 1)?;
                }
            }
            PickleObject::Dict(items) => {
                for pair in items.chunks_exact(2) {
                    let key = self
                        .scalar_text(pair[0])
                        .ok_or_else(|| damaged("a dict key is neither a string nor a number"))?;
                    self.add(pair[1], &child_name(key), depth + 1)?;
                }
            }
            &PickleObject::Tensor { arguments, has_dtype } => {
                let tensor = self.tensor(name, arguments, has_dtype).map_err(|error| error.context(quoted(name)))?;
                self.tensors.push(tensor);
            }
            _ => {
                let Some(text) = self.scalar_text(id) else {
                    bail!(Checkpoint, "{} is neither a tensor nor a plain value", quoted(name));
                };
                self.count_text(&text)?;
                self.values.insert(name.into(), Value::from(text));
            }
        }
        Ok(())
    }

    /// Interprets the arguments of PyTorch's `_rebuild_tensor` functions.
    fn tensor(&self, name: &str, arguments: ObjectId, has_dtype: bool) -> Result<StoredTensor> {
        let (pickle, malformed) =
            (self.pickle, || damaged("the tensor lacks a valid storage, offset, shape or strides"));
        let Some(&[storage, offset, shape, strides, ref extra_arguments @ ..]) = pickle.list(arguments) else {
            return Err(malformed());
        };
        let &PickleObject::Storage(storage) = pickle.get(storage) else { return Err(malformed()) };
        let (key, storage_type) = storage_name(pickle, storage)?;
        // Skip `requires_grad` and the backward hooks.
        let mut extra_arguments = extra_arguments.iter().skip(2).map(|&id| pickle.get(id));
        let dtype = match has_dtype.then(|| extra_arguments.next()) {
            None => storage_type,
            Some(Some(&PickleObject::Global(Global::Type(dtype)))) => dtype,
            Some(_) => return Err(malformed()),
        };
        ensure!(
            !matches!(extra_arguments.next(), Some(PickleObject::Dict(flags)) if !flags.is_empty()),
            Checkpoint,
            "the tensor is a negated or conjugated view; save `tensor.resolve_neg().resolve_conj()` instead"
        );
        let sizes = |id: ObjectId| {
            let items = pickle.list(id).ok_or_else(malformed)?;
            ensure!(items.len() <= MAX_RANK, Checkpoint, "the tensor has more dimensions than the limit, {MAX_RANK}");
            items.iter().map(|&item| pickle.size(item).ok_or_else(malformed)).collect::<Result<Vec<usize>>>()
        };
        let (entry, strides) = (TensorHeader { name: name.into(), dtype, shape: sizes(shape)? }, sizes(strides)?);
        let storage = self
            .storages
            .get(key)
            .ok_or_else(|| err!(Checkpoint, "the tensor's storage {} is missing from the file", quoted(key)))?;
        let data = strided::view(storage, &entry, pickle.size(offset).ok_or_else(malformed)?, &strides)?;
        Ok(StoredTensor { entry, data })
    }
}
