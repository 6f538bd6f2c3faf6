//! Reading a pickle as data.
//!
//! A pickle is a program for a stack machine, and in Python it can import and call anything. This machine cannot call
//! anything. It recognizes the few globals that PyTorch uses to describe tensors, records their arguments, and rejects
//! every other global.

use std::collections::HashMap;
use std::io::{ErrorKind, Read};

use super::names::Global;
use crate::error::{Error, Result, bail, ensure, err};

/// The limits on one pickle, which bound the time and memory needed to read it. A tensor takes about 150 bytes and 35
/// opcodes.
const MAX_BYTES: u64 = 32_000_000;
const MAX_OPCODES: usize = 2_000_000;
const MAX_NAME_BYTES: usize = 256;

/// An index into [`Pickle::objects`]. Objects refer to each other only by index, so cycles and long chains are
/// harmless.
pub(super) type ObjectId = u32;

/// A Python value in a pickle.
#[derive(Debug)]
pub(super) enum PickleObject {
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Text(String),
    /// A tuple, a list or a set.
    List(Vec<ObjectId>),
    /// Alternating keys and values.
    Dict(Vec<ObjectId>),
    Global(Global),
    /// A reference to a storage of the file. It holds the tuple that identifies the storage.
    Storage(ObjectId),
    /// The arguments of the call that would rebuild a tensor. With `has_dtype`, the seventh argument is the dtype.
    Tensor {
        arguments: ObjectId,
        has_dtype: bool,
    },
}

/// All the objects of a pickle. Unpickling it in Python would return `root`.
pub(super) struct Pickle {
    pub objects: Vec<PickleObject>,
    pub root: ObjectId,
    /// The size of the pickle in bytes.
    pub len: u64,
}

impl Pickle {
    /// Reads one pickle, and no byte beyond it.
    pub fn read(input: &mut dyn Read) -> Result<Self> {
        let mut machine = Unpickler {
            input,
            len: 0,
            opcodes: 0,
            objects: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
        };
        while machine.step()? {}
        Ok(Self { root: machine.pop()?, len: machine.len, objects: machine.objects })
    }

    pub fn get(&self, id: ObjectId) -> &PickleObject {
        &self.objects[id as usize]
    }

    pub fn list(&self, id: ObjectId) -> Option<&[ObjectId]> {
        if let PickleObject::List(items) = self.get(id) { Some(items) } else { None }
    }

    pub fn text(&self, id: ObjectId) -> Option<&str> {
        if let PickleObject::Text(text) = self.get(id) { Some(text) } else { None }
    }

    pub fn size(&self, id: ObjectId) -> Option<usize> {
        if let PickleObject::Int(number) = self.get(id) { (*number).try_into().ok() } else { None }
    }
}

/// The error for a malformed pickle.
pub(super) fn damaged(problem: &str) -> Error {
    err!(Checkpoint, "the pickle is damaged: {problem}")
}

/// The state of the pickle stack machine.
struct Unpickler<'a> {
    input: &'a mut dyn Read,
    len: u64,
    opcodes: usize,
    objects: Vec<PickleObject>,
    stack: Vec<ObjectId>,
    /// For each unfinished container, the stack height at which its items begin.
    marks: Vec<usize>,
    memo: HashMap<u64, ObjectId>,
}

impl Unpickler<'_> {
    /// Executes one opcode, and returns whether more follow. The comments use the opcode names of Python's
    /// `pickletools`.
    fn step(&mut self) -> Result<bool> {
        self.count_opcodes(1)?;
        let [opcode] = self.array()?;
        match opcode {
            // STOP, PROTO, FRAME, MARK
            b'.' => return Ok(false),
            0x80 => _ = self.number(1)?,
            0x95 => _ = self.number(8)?,
            b'(' => self.marks.push(self.stack.len()),
            // POP, POP_MARK
            b'0' => _ = self.pop()?,
            b'1' => _ = self.pop_to_mark()?,
            // BINPUT, LONG_BINPUT, MEMOIZE
            b'q' | b'r' | 0x94 => {
                let slot = if opcode == 0x94 { self.memo.len() as u64 } else { self.short_or_long(opcode == b'q')? };
                self.memo.insert(slot, self.top()?);
            }
            // BINGET, LONG_BINGET
            b'h' | b'j' => {
                let slot = self.short_or_long(opcode == b'h')?;
                self.stack.push(
                    *self.memo.get(&slot).ok_or_else(|| damaged("it refers to an object that it never defined"))?,
                );
            }
            // APPEND, SETITEM
            b'a' | b's' => {
                let items = self.pop_many(if opcode == b'a' { 1 } else { 2 })?;
                self.add(items, opcode == b's')?;
            }
            // APPENDS, ADDITEMS, SETITEMS
            b'e' | 0x90 | b'u' => {
                let items = self.pop_to_mark()?;
                self.add(items, opcode == b'u')?;
            }
            // BUILD sets attributes, such as the `_metadata` of a state dict. They hold no weights.
            b'b' => {
                self.pop()?;
                ensure!(
                    matches!(self.objects[self.top()? as usize], PickleObject::Dict(_)),
                    Checkpoint,
                    "the pickle would set the state of an object, but only tensors and plain containers can be read; \
                     if you trust the file, load it in Python and save only its `state_dict()`"
                );
            }
            // REDUCE
            b'R' => {
                let (arguments, function) = (self.pop()?, self.pop()?);
                let result = self.describe_call(function, arguments)?;
                self.stack.push(result);
            }
            _ => {
                let object = self.new_object(opcode)?;
                let id = self.store_object(object);
                self.stack.push(id);
            }
        }
        Ok(true)
    }

    /// Executes an opcode that creates an object.
    fn new_object(&mut self, opcode: u8) -> Result<PickleObject> {
        Ok(match opcode {
            // NONE, NEWTRUE, NEWFALSE
            b'N' => PickleObject::None,
            0x88 | 0x89 => PickleObject::Bool(opcode == 0x88),
            // BININT1, BININT2, BININT, LONG1, BINFLOAT
            b'K' => PickleObject::Int(self.number(1)?.into()),
            b'M' => PickleObject::Int(self.number(2)?.into()),
            b'J' => PickleObject::Int(i32::from_le_bytes(self.array()?).into()),
            0x8a => {
                let len = self.number(1)?;
                let digits = self.bytes(len)?;
                ensure!(len <= 16, Checkpoint, "the pickle has an integer of {len} bytes, but the limit is 16");
                let mut bytes = [if digits.last().is_some_and(|&top| top >= 0x80) { 0xff } else { 0 }; 16];
                bytes[..digits.len()].copy_from_slice(&digits);
                PickleObject::Int(i128::from_le_bytes(bytes))
            }
            b'G' => PickleObject::Float(f64::from_be_bytes(self.array()?)),
            // SHORT_BINUNICODE, BINUNICODE, and Python 2's SHORT_BINSTRING and BINSTRING
            0x8c | b'X' | b'U' | b'T' => {
                let len = self.short_or_long(matches!(opcode, 0x8c | b'U'))?;
                PickleObject::Text(
                    String::from_utf8(self.bytes(len)?).map_err(|_| damaged("a string is not valid UTF-8"))?,
                )
            }
            // EMPTY_TUPLE, EMPTY_LIST, EMPTY_SET, TUPLE1 to TUPLE3, TUPLE, FROZENSET, EMPTY_DICT
            b')' | b']' | 0x8f => PickleObject::List(Vec::new()),
            0x85..=0x87 => PickleObject::List(self.pop_many(usize::from(opcode - 0x84))?),
            b't' | 0x91 => PickleObject::List(self.pop_to_mark()?),
            b'}' => PickleObject::Dict(Vec::new()),
            // BINPERSID, GLOBAL, STACK_GLOBAL
            b'Q' => PickleObject::Storage(self.pop()?),
            b'c' => PickleObject::Global(Global::named(&self.line()?, &self.line()?)?),
            0x93 => match [self.pop()?, self.pop()?].map(|id| &self.objects[id as usize]) {
                [PickleObject::Text(name), PickleObject::Text(module)]
                    if name.len().max(module.len()) <= MAX_NAME_BYTES =>
                {
                    PickleObject::Global(Global::named(module, name)?)
                }
                _ => return Err(damaged("the name of a global is not a string, or is too long")),
            },
            _ => bail!(
                Checkpoint,
                "the pickle has the opcode {opcode:#04x}, which is not used for tensors or plain containers; the file \
                 is damaged, or holds other kinds of objects"
            ),
        })
    }

    /// Returns an object that describes the result of a call. Nothing is actually called.
    fn describe_call(&mut self, function: ObjectId, arguments: ObjectId) -> Result<ObjectId> {
        let object = |id: ObjectId| &self.objects[id as usize];
        let tensor = |function: ObjectId, arguments: ObjectId| match object(function) {
            &PickleObject::Global(Global::Tensor { has_dtype }) => Some(PickleObject::Tensor { arguments, has_dtype }),
            _ => None,
        };
        let (PickleObject::Global(global), PickleObject::List(argument_list)) = (object(function), object(arguments))
        else {
            return Err(damaged("it calls something that is not a function, or passes no argument tuple"));
        };
        let result = match (global, &argument_list[..]) {
            (Global::Tensor { .. }, _) => tensor(function, arguments),
            (Global::WithAttributes, &[inner, class, arguments, _]) => {
                tensor(inner, arguments).filter(|_| matches!(object(class), PickleObject::Global(Global::TensorClass)))
            }
            (Global::Parameter, &[data, ..]) if matches!(object(data), PickleObject::Tensor { .. }) => return Ok(data),
            (Global::Sequence, &[items]) if matches!(object(items), PickleObject::List(_)) => return Ok(items),
            (Global::OrderedDict, []) => Some(PickleObject::Dict(Vec::new())),
            // Python 2 passes a list of pairs.
            (Global::OrderedDict, &[pairs]) if let PickleObject::List(pairs) = object(pairs) => {
                let pair = |&pair: &ObjectId| match object(pair) {
                    PickleObject::List(pair) => <[ObjectId; 2]>::try_from(&pair[..]).ok(),
                    _ => None,
                };
                pairs.iter().map(pair).collect::<Option<Vec<_>>>().map(|pairs| PickleObject::Dict(pairs.concat()))
            }
            _ => None,
        };
        let result = result.ok_or_else(|| damaged("a tensor or a container is built from the wrong arguments"))?;
        if let PickleObject::Dict(items) = &result {
            self.count_opcodes(items.len())?;
        }
        Ok(self.store_object(result))
    }

    /// Counts work against [`MAX_OPCODES`].
    fn count_opcodes(&mut self, opcodes: usize) -> Result<()> {
        self.opcodes += opcodes;
        ensure!(self.opcodes <= MAX_OPCODES, Checkpoint, "the pickle has more opcodes than the limit, {MAX_OPCODES}");
        Ok(())
    }

    fn store_object(&mut self, object: PickleObject) -> ObjectId {
        self.objects.push(object);
        (self.objects.len() - 1) as ObjectId
    }

    /// Adds `items` to the container on top of the stack.
    fn add(&mut self, items: Vec<ObjectId>, is_dict: bool) -> Result<()> {
        let top = self.top()?;
        match &mut self.objects[top as usize] {
            PickleObject::List(contents) if !is_dict => contents.extend(items),
            PickleObject::Dict(contents) if is_dict && items.len().is_multiple_of(2) => contents.extend(items),
            _ => return Err(damaged("it adds items to an object that cannot hold them")),
        }
        Ok(())
    }

    /// The stack height after popping `count` objects. It fails if that would pop past a mark.
    fn height_below(&self, count: usize) -> Result<usize> {
        let height = self.stack.len().checked_sub(count);
        height.filter(|height| self.marks.last() <= Some(height)).ok_or_else(|| damaged("it pops from an empty stack"))
    }

    fn top(&self) -> Result<ObjectId> {
        Ok(self.stack[self.height_below(1)?])
    }

    fn pop(&mut self) -> Result<ObjectId> {
        self.top().inspect(|_| _ = self.stack.pop())
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<ObjectId>> {
        let height = self.height_below(count)?;
        Ok(self.stack.drain(height..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<ObjectId>> {
        let height = self.marks.pop().ok_or_else(|| damaged("it ends a container that it never started"))?;
        Ok(self.stack.drain(height..).collect())
    }

    fn check_size_limit(&self, len: u64) -> Result<()> {
        ensure!(self.len + len <= MAX_BYTES, Checkpoint, "the pickle has more bytes than the limit, {MAX_BYTES}");
        Ok(())
    }

    fn fill(&mut self, out: &mut [u8]) -> Result<()> {
        self.check_size_limit(out.len() as u64)?;
        self.len += out.len() as u64;
        self.input.read_exact(out).map_err(|cause| match cause.kind() {
            ErrorKind::UnexpectedEof => {
                err!(Checkpoint, "the file is truncated: it ends inside its pickle; download or copy it again")
            }
            _ => err!(Io, "{cause}"),
        })
    }

    fn bytes(&mut self, len: u64) -> Result<Vec<u8>> {
        self.check_size_limit(len)?;
        let mut bytes = vec![0; len as usize];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    /// Reads a little-endian unsigned integer of `len` bytes.
    fn number(&mut self, len: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes[..len]).map(|()| u64::from_le_bytes(bytes))
    }

    /// Reads the argument of an opcode that has a one-byte form and a four-byte form.
    fn short_or_long(&mut self, is_short: bool) -> Result<u64> {
        self.number(if is_short { 1 } else { 4 })
    }

    /// Reads a module name or a global's name, which ends with a newline.
    fn line(&mut self) -> Result<String> {
        let mut line = Vec::new();
        while line.len() <= MAX_NAME_BYTES {
            match self.array()? {
                [b'\n'] => return Ok(String::from_utf8_lossy(&line).into_owned()),
                [byte] => line.push(byte),
            }
        }
        Err(damaged("the name of a global is too long, or has no newline after it"))
    }
}
