//! A program specialized to one placement of its inputs, and the code that launches it.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use smallvec::{SmallVec, smallvec};

use super::announcement::announcement;
use super::array::{Array, ArrayData};
use super::code::Code;
use super::interface::{Interface, OutputSource};
use super::placing::ShardingHints;
use crate::axis::Type;
use crate::error::{Result, ensure};
use crate::ir::Primitive;
use crate::job::member;
use crate::pjrt::Statistics;
use crate::runtime::{DeviceGrid, Placement, Storage};
use crate::stablehlo::{Backend, Compiler, Parameter, lower};

/// The lowered code of a program, with the placement of each argument and result.
pub(super) struct LaunchPlan {
    pub code: Code,
    /// The devices that the program runs on, and the type of one array there, for error messages. `None` means the
    /// first device.
    grid: Option<(DeviceGrid, Type)>,
    arguments: Vec<ProgramArgument>,
    /// On the CPU, each large result is written into a buffer that we allocate, and donate after the real arguments.
    scratch: Vec<Type>,
    /// The number of arguments before the last large donated buffer. See [`Self::inputs_to_copy`].
    copied_prefix: usize,
    results: Vec<Option<Placement>>,
}

/// An input of the graph that is passed to the executable. Unused inputs are not passed.
struct ProgramArgument {
    input: usize,
    ty: Type,
    donated: bool,
    /// Whether the program puts a sharding constraint on this argument. If so, it may be passed from the first device.
    may_reshard: bool,
}

impl LaunchPlan {
    pub fn new(interface: &Interface, inputs: &[Option<Placement>], compiler: Compiler) -> Result<Self> {
        let Interface { graph, live, donations, outputs } = interface;
        let types: Vec<&Type> = graph.outputs.iter().map(|&var| &graph.types[var]).collect();
        let (mut forwarded, mut returned_as) = (vec![false; graph.inputs.len()], types.clone());
        for (source, ty) in outputs {
            match *source {
                OutputSource::Input(input) => forwarded[input] = true,
                OutputSource::Result(result) => returned_as[result] = ty,
            }
        }
        // For each result, the donated input of the same shape and dtype that it replaces.
        let mut replaced = vec![None; types.len()];
        for &(input, output) in donations {
            let ty = &graph.types[graph.inputs[input]];
            if let OutputSource::Result(result) = outputs[output].0
                && (ty.dtype(), ty.dims()) == (types[result].dtype(), types[result].dims())
                && !forwarded[input]
            {
                replaced[result].get_or_insert(input);
            }
        }

        let hints = ShardingHints::gather(graph, inputs)?;
        let on_first_cpu = compiler.backend == Backend::Cpu && hints.is_none();
        let place = |result: usize| {
            let replaces = replaced[result].and_then(|input| inputs[input]);
            Some(hints.as_ref()?.place(graph.outputs[result], types[result], returned_as[result], replaces))
        };
        let results: Vec<_> = (0..types.len()).map(place).collect();
        // A buffer can be reused only if the result has the same placement as the input.
        let mut aliases = vec![None; graph.inputs.len()];
        for (result, input) in replaced.iter_mut().enumerate() {
            *input = input.filter(|&input| inputs[input] == results[result]);
            input.iter().for_each(|&input| aliases[input] = Some(result));
        }

        let sharded = graph.equations.iter().filter(|equation| matches!(equation.primitive, Primitive::Shard(_)));
        let may_reshard: FxHashSet<usize> = sharded.map(|equation| equation.args[0]).collect();
        // XLA gets the inputs that are read or donated, followed by the scratch buffers.
        let mut arguments = Vec::new();
        let mut parameters = Vec::new();
        let mut scratch = Vec::new();
        for (input, (&var, alias)) in graph.inputs.iter().zip(aliases).enumerate() {
            if live[var] || alias.is_some() {
                let ty = graph.types[var].clone();
                parameters.push(Parameter { var: Some(var), ty: ty.clone(), alias, placement: inputs[input] });
                arguments.push(ProgramArgument {
                    input,
                    ty,
                    donated: alias.is_some(),
                    may_reshard: may_reshard.contains(&var),
                });
            }
        }
        for (result, &ty) in types.iter().enumerate() {
            if on_first_cpu && replaced[result].is_none() && Storage::is_large(ty) {
                parameters.push(Parameter { var: None, ty: ty.clone(), alias: Some(result), placement: None });
                scratch.push(ty.clone());
            }
        }
        let devices = hints.as_ref().map_or(&[0][..], |hints| hints.grid.device_indices());
        let code = Code::new(compiler, devices, &|compiler| {
            lower(graph, &parameters, &results, hints.as_ref().map(ShardingHints::axis_shardings), compiler)
        });
        let last_large =
            || arguments.iter().rposition(|argument| argument.donated && Storage::is_large(&argument.ty)).unwrap_or(0);
        let copied_prefix = if !on_first_cpu {
            0
        } else if scratch.is_empty() {
            last_large()
        } else {
            arguments.len()
        };
        let grid = hints.map(|hints| (hints.grid, hints.first_sharded));
        Ok(Self { code, grid, arguments, scratch, copied_prefix, results })
    }

    pub fn devices(&self) -> &'static [usize] {
        self.grid.as_ref().map_or(&[0], |(grid, _)| grid.device_indices())
    }

    /// Compiles the program and returns its statistics. Our scratch buffers are not counted as arguments.
    pub fn statistics(&self) -> Result<Statistics> {
        self.grid.iter().try_for_each(|(grid, _)| grid.attached_devices().map(drop))?;
        let mut statistics = self.code.executable(self.devices())?.statistics(self.devices().len())?;
        let scratch = self.scratch.iter().map(|ty| ty.bytes() as u64).sum();
        statistics.arguments = statistics.arguments.saturating_sub(scratch);
        statistics.aliased = statistics.aliased.saturating_sub(scratch);
        Ok(statistics)
    }

    /// The donated inputs that must be copied before the launch, so that the copy can be donated instead.
    ///
    /// Once the CPU plugin is told not to donate one argument, it also copies all later donated arguments. A step count
    /// that is a host scalar would then double an optimizer's memory.
    pub fn inputs_to_copy<A: Array>(&self, inputs: &[&A]) -> impl Iterator<Item = usize> {
        let is_uniquely_owned =
            |input: &A| matches!(input.contents(), Ok(ArrayData::Device(storage)) if Arc::strong_count(storage) == 1);
        let donated = self.arguments[..self.copied_prefix].iter().filter(|argument| argument.donated);
        donated.map(|argument| argument.input).filter(move |&input| !is_uniquely_owned(inputs[input]))
    }

    /// Starts the program, and returns the buffers of its results without waiting for them.
    pub fn launch<A: Array>(&self, inputs: &[&A]) -> Result<SmallVec<[Arc<Storage>; 2]>> {
        let grid = self.grid.as_ref().map(|(grid, _)| grid.attached_devices().map(|_| *grid)).transpose()?;
        let devices = self.devices();
        let is_on_grid = |storage: &Storage| storage.placement.is_some() || matches!(devices, [0]);
        // Host scalars, and replicated copies of arrays from the first device.
        let mut transferred = SmallVec::<[Arc<Storage>; 2]>::new();
        let mut not_donated = SmallVec::<[i64; 4]>::new();
        // Results are uncommitted, in JAX's terms, if the program runs on the first device and all its inputs are
        // uncommitted.
        let mut is_uncommitted = grid.is_none();
        for (index, argument) in self.arguments.iter().enumerate() {
            let input = inputs[argument.input];
            // XLA would accept any buffer of the right byte size, even with the wrong dtype.
            ensure!(
                *input.ty() == argument.ty,
                DType,
                "the program was compiled for an argument of type {}, but was given {}",
                argument.ty,
                input.ty()
            );
            let is_shared = match (input.contents()?, &self.grid) {
                (ArrayData::Device(storage), Some((grid, first_sharded))) if !is_on_grid(storage) => {
                    if !storage.is_uncommitted && !argument.may_reshard {
                        return Err(grid.mismatch_error(first_sharded, (input.ty(), None)));
                    }
                    transferred.push(Arc::new(storage.moved(input.ty(), Some(Placement::replicated(*grid)))?));
                    true
                }
                (ArrayData::Device(storage), _) => {
                    is_uncommitted &= storage.is_uncommitted;
                    Arc::strong_count(storage) > 1
                }
                (ArrayData::Scalar(bits), _) => {
                    transferred.push(Storage::scalar(input.ty(), bits, grid)?);
                    true
                }
            };
            if argument.donated && is_shared {
                not_donated.push(index as i64);
            }
        }
        let executable = self.code.executable(devices)?;
        let scratch = self.scratch.iter().map(|ty| Storage::filled(ty, |_| Ok(()))).collect::<Result<Vec<_>>>()?;
        let on_device = |device: usize| {
            let mut transferred = transferred.iter();
            let arguments = self.arguments.iter().filter_map(move |argument| match inputs[argument.input].contents() {
                Ok(ArrayData::Device(storage)) if is_on_grid(storage) => Some(&**storage),
                _ => transferred.next().map(|storage| &**storage),
            });
            arguments.chain(&scratch).map(move |storage| &storage.buffers[device])
        };
        if devices.len() == 1 {
            let buffers = executable.execute(1, on_device(0), &not_donated, None)?;
            let stored =
                |(buffer, &placement)| Arc::new(Storage { buffers: smallvec![buffer], placement, is_uncommitted });
            return Ok(buffers.into_iter().zip(&self.results).map(stored).collect());
        }
        let local_count = grid.map_or(Ok(1), |grid| grid.local_devices().map(<[_]>::len))?;
        let job = member().filter(|_| local_count < devices.len());
        let execute = || executable.execute(local_count, (0..local_count).flat_map(on_device), &not_donated, job);
        let buffers = match job {
            Some(member) => {
                let arguments = self.arguments.iter().map(|argument| inputs[argument.input]);
                member.launch(&announcement(self.code.in_use().shared_id(devices)?, arguments), execute)?
            }
            None => execute()?,
        };
        let empty = |&placement| Storage { buffers: SmallVec::with_capacity(local_count), placement, is_uncommitted };
        let mut results: Vec<Storage> = self.results.iter().map(empty).collect();
        // The buffers arrive device by device, with one for each result.
        for (buffer, result) in buffers.into_iter().zip((0..self.results.len()).cycle()) {
            results[result].buffers.push(buffer);
        }
        Ok(results.into_iter().map(Arc::new).collect())
    }
}
