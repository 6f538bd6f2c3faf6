//! Trimming a SentencePiece model file.

use std::path::Path;

use prost::Message;
use prost::bytes::Bytes;

use super::model::Vocabulary;
use crate::store::span::Span;

/// The size limit, which is four times the largest known model.
const MAX_BYTES: u64 = 32 << 20;
/// The piece types `NORMAL` and `UNUSED`. The others are the unknown token, control symbols, user symbols and bytes.
const ORDINARY: [i32; 2] = [1, 5];

/// SentencePiece's `ModelProto`, without its self-test. SentencePiece runs that test on loading, and a trimmed model
/// would fail it.
#[derive(Clone, Message)]
struct ModelProto {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    pieces: Vec<Bytes>,
    #[prost(bytes = "vec", optional, tag = "2")]
    trainer: Option<Vec<u8>>,
    #[prost(bytes = "bytes", optional, tag = "3")]
    normalizer: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = "5")]
    denormalizer: Option<Bytes>,
}

#[derive(Message)]
struct ProtoPiece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(int32, optional, tag = "3")]
    kind: Option<i32>,
}

/// The fields of `TrainerSpec` that hold the number of pieces or their ids.
#[derive(Message)]
struct TrainerCounts {
    #[prost(int32, optional, tag = "4")]
    vocab_size: Option<i32>,
    #[prost(int32, optional, tag = "40")]
    unk_id: Option<i32>,
    #[prost(int32, optional, tag = "41")]
    bos_id: Option<i32>,
    #[prost(int32, optional, tag = "42")]
    eos_id: Option<i32>,
    #[prost(int32, optional, tag = "43")]
    pad_id: Option<i32>,
}

/// A SentencePiece model whose ordinary pieces are all in `tokenizer.json`.
pub(crate) struct SentencePiece {
    proto: ModelProto,
    pieces: Vec<MatchedPiece>,
}

/// A piece of the SentencePiece model, matched with `tokenizer.json`.
#[derive(Clone, Copy)]
struct MatchedPiece {
    /// Its id in `tokenizer.json`, if it is there.
    id: Option<u32>,
    is_ordinary: bool,
}

impl SentencePiece {
    /// Reads a model. It returns `None` if the file has another format, or belongs to a different tokenizer than
    /// `model`.
    pub fn read(path: &Path, model: &Vocabulary) -> Option<Self> {
        let bytes = Span::open(path).ok().filter(|file| file.len() <= MAX_BYTES)?.read().ok()?;
        let proto = ModelProto::decode(Bytes::from(bytes)).ok().filter(|proto| !proto.pieces.is_empty())?;
        let identify = |piece: &Bytes| {
            let ProtoPiece { text, kind } = ProtoPiece::decode(&piece[..]).ok()?;
            let (id, is_ordinary) = (model.id(&text), kind.is_none_or(|kind| ORDINARY.contains(&kind)));
            (id.is_some() || !is_ordinary).then_some(MatchedPiece { id, is_ordinary })
        };
        Some(Self { pieces: proto.pieces.iter().map(identify).collect::<Option<_>>()?, proto })
    }

    /// The ids of the pieces that have a special meaning to SentencePiece.
    pub fn reserved(&self) -> impl Iterator<Item = u32> {
        self.pieces.iter().filter(|piece| !piece.is_ordinary).filter_map(|piece| piece.id)
    }

    /// Encodes the model with only the pieces that have a `new_id`, or returns `None` if it cannot represent the new
    /// ids. A tokenizer may add a fixed offset to SentencePiece's ids, as XLM-RoBERTa's does, so each piece must move
    /// by the same distance as its token.
    pub fn subset(&self, new_id: impl Fn(u32) -> Option<u32>) -> Option<Vec<u8>> {
        let mut kept = Vec::new();
        for (position, &MatchedPiece { id, is_ordinary }) in self.pieces.iter().enumerate() {
            if let Some(id) = id.filter(|_| is_ordinary) {
                let Some(new) = new_id(id) else { continue };
                if id as usize + kept.len() != new as usize + position {
                    return None;
                }
            }
            kept.push(position);
        }
        let mut trainer = self.proto.trainer.clone().unwrap_or_default();
        let old = TrainerCounts::decode(&trainer[..]).ok()?;
        let moved =
            |position: Option<i32>| Some(kept.binary_search(&position?.try_into().ok()?).map_or(-1, |new| new as i32));
        let [unk_id, bos_id, eos_id, pad_id] = [old.unk_id, old.bos_id, old.eos_id, old.pad_id].map(moved);
        // In protobuf the last value of a field wins, so appending overrides the old counts.
        trainer.extend(
            TrainerCounts { vocab_size: Some(kept.len() as i32), unk_id, bos_id, eos_id, pad_id }.encode_to_vec(),
        );
        let pieces = kept.iter().map(|&position| self.proto.pieces[position].clone()).collect();
        let (normalizer, denormalizer) = (self.proto.normalizer.clone(), self.proto.denormalizer.clone());
        Some(ModelProto { pieces, trainer: Some(trainer), normalizer, denormalizer }.encode_to_vec())
    }
}
