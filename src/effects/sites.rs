//! The places in a program that may print or fail, and the codes by which its outputs name them.

use std::sync::Arc;

use crate::axis::Type;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Action, Binary, Control, Effect, Graph, Primitive};
use crate::origin::Origin;

/// The most times that one print is kept for each run of its program, and the most memory that it takes for that.
const MAX_RECORDS: usize = 1000;
const MAX_BYTES: usize = 64 << 20;

/// The code for no fault. It is the greatest, so the least of some codes is the earliest fault among them.
pub(super) const CLEAN: i64 = i64::MAX;
/// What a code has for the step of a loop, outside all loops.
pub(super) const NO_ITERATION: i64 = u32::MAX as i64;
/// What a code has added if the fault is a NaN.
pub(super) const IS_NAN: i64 = 1 << 32;

/// The code of a fault at a site, before the step of its loop is added.
pub(super) fn code_of(site: usize) -> i64 {
    (site as i64) << 33
}

/// What is needed to make sense of a program's extra outputs.
#[derive(Default)]
pub(crate) struct Watch {
    /// How many outputs come before the extra ones.
    pub results: usize,
    pub(super) prints: Vec<Print>,
    pub(super) sites: Vec<Site>,
    /// If the program only screens its floats: its graph, and a description of each input, for the search.
    pub(super) screened: Option<(Arc<Graph>, Vec<String>)>,
}

impl Watch {
    /// Whether reading the outputs may show a fault. The program must then leave its inputs as they are.
    pub fn may_fail(&self) -> bool {
        !self.sites.is_empty() || self.screened.is_some()
    }

    /// Adds a site at the current origin, and gives its code.
    pub(super) fn add(&mut self, kind: SiteKind, ty: &Type) -> i64 {
        self.sites.push(Site { kind, ty: ty.clone(), origin: Origin::current() });
        code_of(self.sites.len() - 1)
    }
}

pub(super) struct Site {
    pub kind: SiteKind,
    pub ty: Type,
    pub origin: Origin,
}

pub(super) enum SiteKind {
    /// A check, or a check of positions.
    Effect(Arc<Effect>),
    /// A step that may make a NaN or an infinity, by the name of its primitive.
    Step(&'static str),
    /// An input that may hold a NaN, by its description.
    Input(String),
}

pub(super) struct Print {
    pub effect: Arc<Effect>,
    /// The type of all guards together, and then those of the values.
    pub types: Vec<Type>,
    /// How many records fit. The first half of them keeps the first ones, and the rest the latest.
    pub capacity: usize,
}

/// Adds the prints of `graph`, which runs at most so many `max_runs`, in the order in which they are written.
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
