//! The sites in a program that can print or fail, and the error codes that identify them.
//!
//! An error code is an i64. Bits 33 and up hold the index of the site, bit 32 is [`IS_NAN`], and the low 32 bits hold
//! the iteration of the innermost loop.

use std::sync::Arc;

use crate::axis::Type;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Action, Binary, Control, Effect, Graph, Primitive};
use crate::origin::Origin;

/// The limits on the number of records and on the memory that one print keeps in one run of its program.
const MAX_RECORDS: usize = 1000;
const MAX_BYTES: usize = 64 << 20;

/// The code for no failure. It is the largest code, so the minimum of several codes is the earliest failure among them.
pub(super) const CLEAN: i64 = i64::MAX;
/// The iteration in a code from outside any loop.
pub(super) const NO_ITERATION: i64 = u32::MAX as i64;
/// The bit that is set in a code for a NaN, as opposed to an infinity.
pub(super) const IS_NAN: i64 = 1 << 32;

/// The code of a failure at `site`, before the iteration is added.
pub(super) fn code_of(site: usize) -> i64 {
    (site as i64) << 33
}

/// The tables that are needed to decode a program's extra outputs.
#[derive(Default)]
pub(crate) struct Watch {
    /// The number of ordinary outputs, which come before the extra ones.
    pub results: usize,
    pub(super) prints: Vec<Print>,
    pub(super) sites: Vec<Site>,
    /// If the program only screens its floats: the original graph and a description of each input, for building the
    /// search.
    pub(super) screened: Option<(Arc<Graph>, Vec<String>)>,
}

impl Watch {
    /// Whether the program can report a failure. If so, its inputs must not be donated.
    pub fn may_fail(&self) -> bool {
        !self.sites.is_empty() || self.screened.is_some()
    }

    /// Registers a site at the current origin, and returns its code.
    pub(super) fn add(&mut self, kind: SiteKind, ty: &Type) -> i64 {
        self.sites.push(Site { kind, ty: ty.clone(), origin: Origin::current() });
        code_of(self.sites.len() - 1)
    }
}

/// A place where the program can fail.
pub(super) struct Site {
    pub kind: SiteKind,
    pub ty: Type,
    pub origin: Origin,
}

pub(super) enum SiteKind {
    /// A `debug::check`, or a bounds check on indices.
    Effect(Arc<Effect>),
    /// An equation that may produce a NaN or an infinity, with the name of its primitive.
    Equation(&'static str),
    /// An input that may contain a NaN, with its description.
    Input(String),
}

/// A print, and the layout of its buffers in the log.
pub(super) struct Print {
    pub effect: Arc<Effect>,
    /// The type of the combined guard, followed by the types of the values.
    pub types: Vec<Type>,
    /// The number of records that the buffers hold. Half of them are the earliest records, and the others the latest.
    pub capacity: usize,
}

/// Appends the prints of `graph` in program order. `max_runs` is an upper bound on how often the graph runs.
pub(super) fn find_prints(graph: &Graph, max_runs: usize, prints: &mut Vec<Print>) -> Result<()> {
    for equation in &graph.equations {
        if let Primitive::Effect(effect) = &equation.primitive
            && matches!(effect.action, Action::Print { .. })
        {
            let (values, guards) = equation.args.split_at(effect.values());
            let live = guards.iter().try_fold(Type::scalar(DType::Bool), |all, &guard| {
                Primitive::Binary(Binary::And).result_types(&[&all, &graph.types[guard]]).map(|mut both| both.remove(0))
            })?;
            let types: Vec<Type> =
                [live].into_iter().chain(values.iter().map(|&var| graph.types[var].clone())).collect();
            let fitting = MAX_BYTES / types.iter().map(Type::bytes).sum::<usize>().max(1);
            prints.push(Print {
                effect: effect.clone(),
                types,
                capacity: max_runs.clamp(1, fitting.clamp(2, MAX_RECORDS)),
            });
        }
        let max_runs = match equation.primitive.control() {
            Some(Control::Scan(scan)) => max_runs.saturating_mul(scan.over.axis.size),
            Some(Control::While(_)) => usize::MAX,
            _ => max_runs,
        };
        equation.primitive.running_graphs().iter().try_for_each(|inner| find_prints(inner, max_runs, prints))?;
    }
    Ok(())
}
