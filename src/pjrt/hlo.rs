//! The parts of XLA's `hlo.proto` that are needed to find the collectives and loops in a compiled program.

use prost::Message;

#[derive(Message)]
pub(super) struct ModuleWithConfig {
    #[prost(message, optional, tag = "1")]
    pub module: Option<HloModule>,
}

#[derive(Message)]
pub(super) struct HloModule {
    #[prost(message, repeated, tag = "3")]
    pub computations: Vec<HloComputation>,
    #[prost(int64, tag = "6")]
    pub entry: i64,
}

#[derive(Message)]
pub(super) struct HloComputation {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub instructions: Vec<Instruction>,
    #[prost(int64, tag = "5")]
    pub id: i64,
    #[prost(int64, tag = "6")]
    pub root: i64,
}

#[derive(Message)]
pub(super) struct Instruction {
    #[prost(string, tag = "2")]
    pub opcode: String,
    #[prost(message, optional, tag = "3")]
    pub shape: Option<HloShape>,
    #[prost(message, optional, tag = "8")]
    pub literal: Option<Literal>,
    #[prost(int64, tag = "13")]
    pub tuple_index: i64,
    #[prost(int64, tag = "26")]
    pub channel: i64,
    #[prost(int64, tag = "35")]
    pub id: i64,
    #[prost(int64, repeated, tag = "36")]
    pub operands: Vec<i64>,
    #[prost(int64, repeated, tag = "38")]
    pub called: Vec<i64>,
    #[prost(bytes, tag = "43")]
    pub backend_config: Vec<u8>,
    #[prost(string, tag = "63")]
    pub comparison: String,
}

#[derive(Message)]
pub(super) struct HloShape {
    #[prost(int32, tag = "2")]
    pub element_type: i32,
    #[prost(int64, repeated, tag = "3")]
    pub dimensions: Vec<i64>,
    #[prost(message, repeated, tag = "4")]
    pub tuple: Vec<HloShape>,
}

#[derive(Message)]
pub(super) struct Literal {
    #[prost(int32, repeated, tag = "4")]
    pub signed: Vec<i32>,
    #[prost(uint32, repeated, tag = "6")]
    pub unsigned: Vec<u32>,
}

impl HloShape {
    pub fn bytes(&self) -> u64 {
        // The numbers are those of XLA's `PrimitiveType`: 13 is a tuple, and the other arms are the 64-, 32- and 16-bit
        // types.
        let size = match self.element_type {
            13 => return self.tuple.iter().map(Self::bytes).sum(),
            5 | 9 | 12 => 8,
            4 | 8 | 11 => 4,
            3 | 7 | 10 | 16 => 2,
            _ => 1,
        };
        self.dimensions.iter().fold(size, |bytes, &dimension| bytes.saturating_mul(dimension as u64))
    }
}

impl HloComputation {
    /// The instruction with this id. Only the lower 32 bits are compared, since newer versions of XLA put the
    /// computation's number in the upper half of some ids but not of others.
    pub fn instruction(&self, id: i64) -> Option<&Instruction> {
        self.instructions.iter().find(|instruction| instruction.id as u32 == id as u32)
    }

    /// The instruction with this id or, if that is a `copy`, the instruction that it copies.
    pub fn source(&self, id: i64) -> Option<&Instruction> {
        let instruction = self.instruction(id)?;
        if instruction.opcode == "copy" { self.source(*instruction.operands.first()?) } else { Some(instruction) }
    }

    /// If the instruction `id` extracts an element of the computation's tuple parameter, that element's index.
    pub fn element_of_parameter(&self, id: i64) -> Option<usize> {
        let element = self.source(id).filter(|element| element.opcode == "get-tuple-element")?;
        (self.source(*element.operands.first()?)?.opcode == "parameter").then_some(element.tuple_index as usize)
    }

    /// The value of the instruction `id`, if it is an integer constant or an element of the parameter whose value is in
    /// `parameter_constants`.
    pub fn integer(&self, id: i64, parameter_constants: &[Option<i64>]) -> Option<i64> {
        if let Some(element) = self.element_of_parameter(id) {
            return *parameter_constants.get(element)?;
        }
        let literal = self.source(id).filter(|constant| constant.opcode == "constant")?.literal.as_ref()?;
        match (&literal.signed[..], &literal.unsigned[..]) {
            (&[value], []) => Some(value.into()),
            ([], &[value]) => Some(value.into()),
            _ => None,
        }
    }
}
