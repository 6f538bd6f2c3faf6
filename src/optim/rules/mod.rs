//! The built-in optimizers. Each computes the same update as its counterpart in Optax.

mod adafactor;
mod adam;
mod lion;
mod muon;
mod sgd;

pub use adafactor::Adafactor;
pub use adam::Adam;
pub use lion::Lion;
pub use muon::Muon;
pub use sgd::Sgd;
