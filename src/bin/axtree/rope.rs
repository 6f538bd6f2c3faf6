//! The option of `axtree resize` that scales rotary position embeddings.

use axtree::checkpoint::{Resize, Rope};

#[derive(clap::Args)]
#[group(skip)]
pub struct RopeArguments {
    /// Scale the rotary position embeddings to the new size of `position`
    #[arg(long, value_name = "SCALING")]
    rope: Option<RopeChoice>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum RopeChoice {
    /// YaRN: interpolate only the low frequencies, and sharpen attention
    Yarn,
    /// Interpolate all frequencies by the same factor; the model then needs fine-tuning
    Linear,
    /// Raise the base, `rope_theta`, which every runtime supports
    Theta,
}

impl RopeArguments {
    pub fn add_to(&self, request: Resize) -> Resize {
        match self.rope {
            Some(RopeChoice::Yarn) => request.rope(Rope::Yarn),
            Some(RopeChoice::Linear) => request.rope(Rope::Linear),
            Some(RopeChoice::Theta) => request.rope(Rope::Theta),
            None => request,
        }
    }
}
