//! Decoding a program's extra outputs: prints are displayed, and the first failed check becomes an error.

use std::cell::RefCell;
use std::fmt::{Display, Write as _};
use std::io::Write as _;

use super::floats::HOLDS_NAN;
use super::sites::{CLEAN, IS_NAN, NO_ITERATION, Print, Site, SiteKind, Watch, code_of};
use crate::axis::{Axis, Name, Type};
use crate::dtype::bits_of;
use crate::error::{Error, ErrorKind, Result, list};
use crate::host::HostArray;
use crate::ir::{Action, Effect};

/// Printed arrays with their labels.
type Captured = Vec<(String, HostArray)>;

thread_local! {
    static CAPTURED: RefCell<Option<Captured>> = const { RefCell::new(None) };
}

/// Runs `f`, and returns the arrays that it prints instead of displaying them.
pub(crate) fn capturing<R>(f: impl FnOnce() -> R) -> (R, Captured) {
    /// Restores the outer capture, even after a panic.
    struct RestoreCapture(Option<Captured>);
    impl Drop for RestoreCapture {
        fn drop(&mut self) {
            CAPTURED.set(self.0.take());
        }
    }
    let _restore = RestoreCapture(CAPTURED.replace(Some(Vec::new())));
    (f(), CAPTURED.take().unwrap_or_default())
}

/// Writes to standard error. Failures are ignored, because a closed stream should not fail a program.
fn write_line(line: impl Display) {
    _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Displays one line of a print, or captures its value inside [`capturing`].
pub(crate) fn show(label: String, value: Option<HostArray>) {
    CAPTURED.with_borrow_mut(|captured| match (captured, value) {
        (Some(captured), value) => captured.extend(value.map(|value| (label, value))),
        (None, Some(value)) => write_line(format_args!("{label}: {value}")),
        (None, None) => write_line(label),
    });
}

fn read_i64(bytes: &[u8]) -> i64 {
    bits_of(&bytes[..8]) as i64
}

/// One execution of a print, as read back from the log.
struct PrintRecord<'a> {
    timestamp: i64,
    print: &'a Print,
    /// The print's buffers of guards and values, and this record's slot in them.
    buffers: &'a [Vec<u8>],
    slot: usize,
    /// How many records just before this one were dropped because the buffers were full.
    dropped: usize,
}

impl Watch {
    /// Displays the prints in the extra `outputs`, and returns the first failure as an error.
    ///
    /// Otherwise, returns whether the program found a NaN or an infinity without blaming an equation for it. The caller
    /// should then run [`Self::search`].
    pub fn report(&self, outputs: impl Iterator<Item = Result<Vec<u8>>>) -> Result<bool> {
        let outputs = match outputs.collect::<Result<Vec<_>>>() {
            Ok(outputs) => outputs,
            Err(error) if self.may_fail() => return Err(error),
            // The inputs may have been donated, so the error is left for whoever reads the results.
            Err(error) => {
                write_line(format_args!("debug::print: cannot read the printed values from the device: {error}"));
                return Ok(false);
            }
        };
        let (failures, logs) = outputs.split_at(if self.may_fail() { 4 } else { 0 });
        self.show_prints(logs)?;
        // These four outputs are the three of `Log::failure`, and the worst status among the results.
        match failures.iter().map(|bytes| read_i64(bytes)).collect::<Vec<_>>()[..] {
            [code, position, element, _] if code != CLEAN => Err(self.decode_error(code, position as usize, element)),
            [.., code] if code < HOLDS_NAN => Err(self.decode_error(code, 0, 0)),
            [.., code] => Ok(code != CLEAN),
            [] => Ok(false),
        }
    }

    /// Displays all records in the order in which their prints ran.
    fn show_prints(&self, mut logs: &[Vec<u8>]) -> Result<()> {
        let mut records = Vec::new();
        for print in &self.prints {
            let (log, later_logs) = logs.split_at(2 + print.types.len());
            let run_count = read_i64(&log[0]) as usize;
            let timestamps = &log[1];
            let buffers = &log[2..];
            let record = |slot: usize| PrintRecord {
                timestamp: read_i64(&timestamps[8 * slot..]),
                print,
                buffers,
                slot,
                dropped: 0,
            };
            let first = records.len();
            records.extend((0..run_count.min(print.capacity)).map(record));
            records[first..].sort_by_key(|record| record.timestamp);
            if run_count > print.capacity {
                records[first + print.capacity / 2].dropped = run_count - print.capacity;
            }
            logs = later_logs;
        }
        records.sort_by_key(|record| record.timestamp);
        records.iter().try_for_each(|record| record.print.show(record.buffers, record.slot, record.dropped))
    }

    /// The error for a failure `code`. For a check, `position` and `element` are the index and value of the failing
    /// element.
    fn decode_error(&self, code: i64, position: usize, element: i64) -> Error {
        let Site { kind: site_kind, ty, origin } = &self.sites[(code / code_of(1)) as usize];
        let problem = if code & IS_NAN != 0 { "a NaN" } else { "an infinity" };
        let at = |effect: &Effect| match ty.axes() {
            [] => String::new(),
            axes => format!(", at [{}]", describe_indices(effect, &coordinates(axes, position))),
        };
        let (kind, operation, mut message) = match site_kind {
            SiteKind::Effect(effect) => match &effect.action {
                &Action::InRange { axis, len } => {
                    let requested = match len {
                        1 => format!("index {element}"),
                        _ => format!("{element}..{}", i128::from(element) + len as i128),
                    };
                    let message = format!("{requested} is out of range for {axis}{}", at(effect));
                    (ErrorKind::InvalidArgument, origin.operation, message)
                }
                Action::Check(text) | Action::Print { title: text, .. } => {
                    (ErrorKind::CheckFailed, Some("debug::check"), format!("{text}{}", at(effect)))
                }
            },
            SiteKind::Equation(primitive) => {
                let subject = if origin.is_backward { "its gradient" } else { "it" };
                // Inside a `vmap`, the user sees the array without the mapped axis.
                let dtype = ty.dtype();
                let axes = list(ty.axes().iter().filter(|axis| !axis.name.is_private()));
                let message = format!("{subject} gave {problem} in {dtype}[{axes}], which reached the result");
                (ErrorKind::NotFinite, origin.operation.or(Some(primitive)), message)
            }
            SiteKind::Input(input) => {
                let message = format!("{input}, {ty}, already contained a NaN, which reached the result");
                (ErrorKind::NotFinite, origin.operation, message)
            }
        };
        if code & NO_ITERATION != NO_ITERATION {
            _ = write!(message, ", in iteration {} of its loop", code & NO_ITERATION);
        }
        origin.scope.iter().for_each(|scope| _ = write!(message, ", in the scope `{scope}`"));
        let _origin = origin.enter();
        operation.into_iter().fold(Error::new(kind, message), Error::during)
    }
}

/// The index along each of `axes` of the element at a row-major position.
fn coordinates(axes: &[Axis], mut position: usize) -> Vec<(Name, usize)> {
    let mut indices: Vec<_> = axes.iter().map(|axis| (axis.name, 0)).collect();
    for ((_, index), axis) in indices.iter_mut().zip(axes).rev() {
        (*index, position) = (position % axis.size, position / axis.size);
    }
    indices
}

/// Formats indices as `batch=2, time=0`, with the user's axis names.
fn describe_indices(effect: &Effect, indices: &[(Name, usize)]) -> String {
    list(indices.iter().map(|&(name, index)| format!("{}={index}", effect.public_name(name))))
}

impl Print {
    /// Displays the record in `slot`, after a note about any records that were `dropped` before it.
    ///
    /// Under `vmap`, the batched value is displayed once if the guards are true for all batch entries. Otherwise, each
    /// entry whose guards are true is displayed separately.
    fn show(&self, buffers: &[Vec<u8>], slot: usize, dropped: usize) -> Result<()> {
        let Action::Print { title, labels } = &self.effect.action else { return Ok(()) };
        if dropped > 0 {
            write_line(format_args!(
                "{title}: {dropped} more are left out here, because a print keeps at most {} values in one call",
                self.capacity
            ));
        }
        let record = |index: usize| &buffers[index][slot * self.types[index].bytes()..][..self.types[index].bytes()];
        let entries: Vec<_> = match record(0) {
            live if live.iter().all(|&is_live| is_live != 0) => vec![Vec::new()],
            live => (0..live.len())
                .filter(|&entry| live[entry] != 0)
                .map(|entry| coordinates(self.types[0].axes(), entry))
                .collect(),
        };
        for entry in entries {
            let suffix =
                if entry.is_empty() { String::new() } else { format!(" [{}]", describe_indices(&self.effect, &entry)) };
            if labels.is_empty() {
                show(format!("{title}{suffix}"), None);
            }
            for (index, label) in labels.iter().enumerate() {
                show(
                    format!("{label}{suffix}"),
                    Some(self.entry_slice(&self.types[index + 1], record(index + 1), &entry)?),
                );
            }
        }
        Ok(())
    }

    /// The slice of an array that belongs to one batch `entry`, with the user's axis names.
    fn entry_slice(&self, ty: &Type, bytes: &[u8], entry: &[(Name, usize)]) -> Result<HostArray> {
        let fixed: Vec<Name> = entry.iter().map(|(name, _)| *name).collect();
        let mut axes: Vec<Axis> = ty.without(&fixed).collect();
        for index in 0..axes.len() {
            let public = self.effect.public_name(axes[index].name);
            if axes.iter().all(|axis| axis.name != public) {
                axes[index].name = public;
            }
        }
        let belongs = |position: usize| {
            let matches_entry = |index: &(Name, usize)| !fixed.contains(&index.0) || entry.contains(index);
            entry.is_empty() || coordinates(ty.axes(), position).iter().all(matches_entry)
        };
        let elements = bytes.chunks_exact(ty.dtype().size()).enumerate().filter(|(position, _)| belongs(*position));
        Ok(HostArray::from_bytes(
            Type::new(axes, ty.dtype())?,
            elements.flat_map(|(_, bytes)| bytes).copied().collect(),
        ))
    }
}
