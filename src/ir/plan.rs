//! A program for one placement of its inputs: its text, and where each argument and result lies.

use std::sync::Arc;

use rustc_hash::FxHashSet;
use smallvec::{SmallVec, smallvec};

use super::build::barrier;
use super::lower::{Parameter, lower};
use super::placing::Hints;
use super::primitive::Primitive;
use super::program::{Program, Source};
use super::value::{Data, NamedArray};
use crate::axis::Type;
use crate::error::{Result, ensure};
use crate::runtime::{Grid, Placement, ProgramId, Storage, runtime};

pub(super) struct Plan {
    pub text: String,
    id: ProgramId,
    /// Where it runs, and a type that lies there. `None` is the first device.
    grid: Option<(Grid, Type)>,
    arguments: Vec<Argument>,
    /// On the CPU, each large result is written into memory of ours, donated after the arguments.
    scratch: Vec<Type>,
    /// How many arguments stand before the last large buffer that is donated.
    before_large: usize,
    results: Vec<Option<Placement>>,
}

struct Argument {
    input: usize,
    ty: Type,
    donated: bool,
    /// Whether the program itself shards it, and so may take it from the first device.
    invited: bool,
}

impl Plan {
    pub fn new(program: &Program, inputs: &[Option<Placement>], one_cpu: bool) -> Result<Self> {
        let Program { graph, live, outputs, .. } = program;
        let types: Vec<&Type> = graph.outputs.iter().map(|&var| &graph.types[var]).collect();
        let (mut forwarded, mut returned_as) = (vec![false; graph.inputs.len()], types.clone());
        for (source, ty) in outputs {
            match *source {
                Source::Input(input) => forwarded[input] = true,
                Source::Result(result) => returned_as[result] = ty,
            }
        }
        // For each result, the donated input of its shape that it replaces.
        let mut replaced = vec![None; types.len()];
        for &(input, output) in &program.donations {
            let ty = &graph.types[graph.inputs[input]];
            if let Source::Result(result) = outputs[output].0
                && (ty.dtype(), ty.dims()) == (types[result].dtype(), types[result].dims())
                && !forwarded[input]
            {
                replaced[result].get_or_insert(input);
            }
        }

        let hints = Hints::gather(graph, inputs)?;
        let place = |result: usize| {
            let replaces = replaced[result].and_then(|input| inputs[input]);
            Some(hints.as_ref()?.place(graph.outputs[result], types[result], returned_as[result], replaces))
        };
        let results: Vec<_> = (0..types.len()).map(place).collect();
        let mut aliases = vec![None; graph.inputs.len()];
        for (result, input) in replaced.iter_mut().enumerate() {
            *input = input.filter(|&input| inputs[input] == results[result]);
            input.iter().for_each(|&input| aliases[input] = Some(result));
        }

        let sharded = graph.steps.iter().filter(|step| matches!(step.primitive, Primitive::Shard(_)));
        let invited: FxHashSet<usize> = sharded.map(|step| step.args[0]).collect();
        let (mut arguments, mut parameters, mut scratch) = (Vec::new(), Vec::new(), Vec::new());
        for (input, (&var, alias)) in graph.inputs.iter().zip(aliases).enumerate() {
            if live[var] || alias.is_some() {
                let ty = graph.types[var].clone();
                parameters.push(Parameter { var: Some(var), ty: ty.clone(), alias, placement: inputs[input] });
                arguments.push(Argument { input, ty, donated: alias.is_some(), invited: invited.contains(&var) });
            }
        }
        for (result, &ty) in types.iter().enumerate() {
            if one_cpu && replaced[result].is_none() && Storage::is_large(ty) {
                parameters.push(Parameter { var: None, ty: ty.clone(), alias: Some(result), placement: None });
                scratch.push(ty.clone());
            }
        }
        let grid = hints.as_ref().map(|hints| hints.grid);
        let text = lower(graph, &parameters, &results, grid, one_cpu);
        let id = ProgramId::of(&text, grid.map_or(&[0], Grid::positions));
        let last_large = || arguments.iter().rposition(|own| own.donated && Storage::is_large(&own.ty)).unwrap_or(0);
        let before_large = if !one_cpu {
            0
        } else if scratch.is_empty() {
            last_large()
        } else {
            arguments.len()
        };
        let grid = hints.map(|hints| (hints.grid, hints.witness));
        Ok(Self { text, id, grid, arguments, scratch, before_large, results })
    }

    pub fn devices(&self) -> &'static [usize] {
        self.grid.as_ref().map_or(&[0], |(grid, _)| grid.positions())
    }

    /// Once the CPU plugin is told to keep one argument, it copies all donated ones after it too: a
    /// step count that is a host scalar would double an optimizer's memory. So such an argument is
    /// copied here, and the copy is donated.
    pub fn launch(&self, inputs: &[&NamedArray]) -> Result<SmallVec<[Arc<Storage>; 2]>> {
        let mut copies = Vec::new();
        for &Argument { input, donated, .. } in &self.arguments[..self.before_large] {
            let is_sole = matches!(&inputs[input].data, Data::Device(storage) if Arc::strong_count(storage) == 1);
            if donated && !is_sole {
                copies.push((input, barrier(&[inputs[input]])?.remove(0)));
            }
        }
        if copies.is_empty() {
            return self.launch_as_given(inputs);
        }
        let mut inputs = inputs.to_vec();
        copies.iter().for_each(|(input, copy)| inputs[*input] = copy);
        self.launch_as_given(&inputs)
    }

    fn launch_as_given(&self, inputs: &[&NamedArray]) -> Result<SmallVec<[Arc<Storage>; 2]>> {
        let grid = self.grid.as_ref().map(|(grid, _)| grid.present().map(|_| *grid)).transpose()?;
        let devices = self.devices();
        let is_here = |storage: &Storage| storage.placement.is_some() || matches!(devices, [0]);
        // Scalars, and copies of arrays that follow the others here.
        let mut brought = SmallVec::<[Arc<Storage>; 2]>::new();
        let mut kept = SmallVec::<[i64; 4]>::new();
        let mut follows = grid.is_none();
        for (index, argument) in self.arguments.iter().enumerate() {
            let input = inputs[argument.input];
            // XLA would accept any buffer of the right byte size.
            ensure!(input.ty == argument.ty, DType, "a program for {} was given {}", argument.ty, input.ty);
            let shared = match (&input.data, &self.grid) {
                (Data::Device(storage), Some((grid, witness))) if !is_here(storage) => {
                    if !storage.follows && !argument.invited {
                        return Err(grid.mixed(witness, (&input.ty, None)));
                    }
                    brought.push(Arc::new(storage.moved(&input.ty, Some(Placement::whole(*grid)))?));
                    true
                }
                (Data::Device(storage), _) => {
                    follows &= storage.follows;
                    Arc::strong_count(storage) > 1
                }
                (Data::Scalar(bits), _) => {
                    brought.push(Storage::scalar(&input.ty, *bits, grid)?);
                    true
                }
                _ => return Err(input.no_values()),
            };
            if argument.donated && shared {
                kept.push(index as i64);
            }
        }
        let executable = runtime()?.executables.get(self.id, &self.text, devices)?;
        let scratch = self.scratch.iter().map(|ty| Storage::filled(ty, |_| Ok(()))).collect::<Result<Vec<_>>>()?;
        let on_device = |device: usize| {
            let mut brought = brought.iter();
            let arguments = self.arguments.iter().filter_map(move |argument| match &inputs[argument.input].data {
                Data::Device(storage) if is_here(storage) => Some(&**storage),
                _ => brought.next().map(|storage| &**storage),
            });
            arguments.chain(&scratch).map(move |storage| &storage.buffers[device])
        };
        if devices.len() == 1 {
            let buffers = executable.execute(1, on_device(0), &kept)?;
            let stored = |(buffer, &placement)| Arc::new(Storage { buffers: smallvec![buffer], placement, follows });
            return Ok(buffers.into_iter().zip(&self.results).map(stored).collect());
        }
        let buffers = executable.execute(devices.len(), (0..devices.len()).flat_map(on_device), &kept)?;
        let empty = |&placement| Storage { buffers: SmallVec::with_capacity(devices.len()), placement, follows };
        let mut results: Vec<Storage> = self.results.iter().map(empty).collect();
        for (buffer, result) in buffers.into_iter().zip((0..self.results.len()).cycle()) {
            results[result].buffers.push(buffer);
        }
        Ok(results.into_iter().map(Arc::new).collect())
    }
}
