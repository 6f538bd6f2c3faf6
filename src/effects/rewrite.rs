//! The pass that rewrites a graph without effects, threading the log and the float statuses through its control flow.

use std::ops::Range;
use std::sync::Arc;

use super::builder::Builder;
use super::floats::{self, CheckedValue, FloatCheck};
use super::log::{Log, failing_elements};
use super::setting::{checks_at, current_checks};
use super::sites::{CLEAN, NO_ITERATION, SiteKind, Watch, find_prints};
use crate::axis::Type;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Action, Binary, Compare, Control, Effect, Graph, Primitive, Scan, While};
use crate::origin::Origin;

/// Whether float checks are enabled for any equation that `graph` executes.
fn checks_floats(graph: &Graph) -> Result<bool> {
    for equation in &graph.equations {
        if checks_at(&equation.origin)?.floats() {
            return Ok(true);
        }
        for subgraph in equation.primitive.running_graphs() {
            if checks_floats(subgraph)? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Whether `graph` has effects or float checks, and so must go through [`instrument`] before it can run.
pub(crate) fn is_watched(graph: &Graph) -> Result<bool> {
    Ok(graph.has_effects() || checks_floats(graph)?)
}

/// Rewrites `graph` so that its effects become extra outputs, and returns it with the [`Watch`] that decodes them.
///
/// `describe` names an input by its index, for the error that is raised if that input contains a NaN.
pub(crate) fn instrument(graph: Graph, describe: &dyn Fn(usize) -> String) -> Result<(Graph, Watch)> {
    if !checks_floats(&graph)? {
        return rewrite(&graph, Watch::default(), FloatCheck::None, &[]);
    }
    let inputs = (0..graph.inputs.len()).map(describe).collect();
    let graph = Arc::new(graph);
    rewrite(&graph, Watch { screened: Some((graph.silenced(), inputs)), ..Watch::default() }, FloatCheck::Screen, &[])
}

impl Watch {
    /// The second program, which finds the equation that produced the non-finite values that screening detected. It
    /// takes the same inputs. Returns `None` if this program does no screening.
    pub fn search(&self) -> Result<Option<(Graph, Self)>> {
        self.screened
            .as_ref()
            .map(|(graph, inputs)| rewrite(graph, Self::default(), FloatCheck::Search, inputs))
            .transpose()
    }
}

/// Rewrites the top-level graph. Its outputs become the original outputs, then four scalars that describe failures (if
/// the program can fail), then the buffers of the prints.
fn rewrite(
    graph: &Graph,
    mut watch: Watch,
    float_check: FloatCheck,
    descriptions: &[String],
) -> Result<(Graph, Watch)> {
    watch.results = graph.outputs.len();
    find_prints(graph, 1, &mut watch.prints)?;
    let mut builder = Builder::default();
    let vars: Vec<usize> = graph.inputs.iter().map(|&var| builder.graph.add_input(graph.types[var].clone())).collect();
    let log = Log::empty(&mut builder, &watch.prints)?;
    let iteration = builder.integer(NO_ITERATION);
    let mut scope = GraphRewrite { builder, log, iteration, float_check };

    let mut inputs = Vec::new();
    for (index, var) in vars.into_iter().enumerate() {
        let ty = scope.builder.ty(var).clone();
        let mut status = None;
        if float_check == FloatCheck::Search && ty.dtype().is_float() {
            let code = current_checks()?
                .floats()
                .then(|| scope.code(watch.add(SiteKind::Input(descriptions[index].clone()), &ty)));
            status = Some(floats::input_status(&mut scope.builder, var, code.transpose()?)?);
        }
        inputs.push(CheckedValue { var, status });
    }
    let mut rewriter = Rewriter { watch, next_print: 0 };
    let outputs = rewriter.call(&mut scope, graph, &inputs)?;

    let GraphRewrite { mut builder, log, .. } = scope;
    let mut all_outputs: Vec<usize> = outputs.iter().map(|output| output.var).collect();
    if rewriter.watch.may_fail() {
        let mut statuses: Vec<usize> = outputs.iter().filter_map(|output| output.status).collect();
        for output in outputs.iter().filter(|_| float_check == FloatCheck::Screen) {
            if builder.ty(output.var).dtype().is_float() {
                statuses.push(floats::unblamed_status(&mut builder, output.var)?);
            }
        }
        let worst = builder.fold(Binary::Min, statuses)?;
        all_outputs.extend(log.failure.into_iter().chain([worst.unwrap_or_else(|| builder.integer(CLEAN))]));
    }
    builder.graph.outputs = all_outputs.into_iter().chain(log.prints.into_values().flatten()).collect();
    builder.graph.prune();
    Ok((builder.graph, rewriter.watch))
}

/// A graph or subgraph under construction.
struct GraphRewrite {
    builder: Builder,
    log: Log,
    /// The variable that counts the iterations of the innermost loop. It saturates at [`NO_ITERATION`].
    iteration: usize,
    float_check: FloatCheck,
}

/// A flat list of variables, which the `unpack` methods consume from the front.
type Vars = std::vec::IntoIter<usize>;

impl GraphRewrite {
    /// Starts a subgraph, and returns it with its inputs. The caller must set its log and its iteration from those
    /// inputs.
    fn inner(&self, types: impl IntoIterator<Item = Type>) -> (Self, Vars) {
        let mut builder = Builder::default();
        let inputs: Vec<usize> = types.into_iter().map(|ty| builder.graph.add_input(ty)).collect();
        (Self { builder, log: self.log.clone(), ..*self }, inputs.into_iter())
    }

    fn types(&self, vars: &[usize]) -> Vec<Type> {
        vars.iter().map(|&var| self.builder.ty(var).clone()).collect()
    }

    fn finish(mut self, outputs: Vec<usize>) -> Arc<Graph> {
        self.builder.graph.outputs = outputs;
        self.builder.graph.prune();
        Arc::new(self.builder.graph)
    }

    /// The error code of a site, with the current iteration added.
    fn code(&mut self, site_code: i64) -> Result<usize> {
        self.builder.binary_with(Binary::Add, self.iteration, site_code)
    }

    /// Whether values of this type have a status.
    fn has_status(&self, ty: &Type) -> bool {
        match self.float_check {
            FloatCheck::None => false,
            FloatCheck::Screen => ty.dtype().is_integer(),
            FloatCheck::Search => ty.dtype().is_number(),
        }
    }

    /// The statuses to pass to or from a subgraph along with `values`: one for each value whose type has a status.
    fn statuses(&mut self, values: &[CheckedValue]) -> Vec<usize> {
        let clean = self.builder.integer(CLEAN);
        let tracked = values.iter().filter(|value| self.has_status(self.builder.ty(value.var)));
        tracked.map(|value| value.status.unwrap_or(clean)).collect()
    }

    /// Pairs `vars` with the next items of `statuses`. This is the inverse of [`Self::statuses`].
    fn with_statuses(&self, vars: Vec<usize>, statuses: &mut Vars) -> Vec<CheckedValue> {
        let value = |var| CheckedValue {
            var,
            status: self.has_status(self.builder.ty(var)).then(|| statuses.next()).flatten(),
        };
        vars.into_iter().map(value).collect()
    }

    /// Flattens `values` to their variables, followed by their statuses.
    fn pack(&mut self, values: &[CheckedValue]) -> Vec<usize> {
        values.iter().map(|value| value.var).chain(self.statuses(values)).collect()
    }

    /// The inverse of [`Self::pack`], for `count` values.
    fn unpack(&self, count: usize, vars: &mut Vars) -> Vec<CheckedValue> {
        self.with_statuses(vars.take(count).collect(), vars)
    }

    /// Flattens the state that enters or leaves a loop or a branch: `values`, and the log of the `prints` inside.
    fn pack_state(&mut self, values: &[CheckedValue], prints: &Range<usize>) -> Vec<usize> {
        [self.pack(values), self.log.vars(prints)].concat()
    }

    /// The inverse of [`Self::pack_state`]. It updates the log, and returns the `count` values.
    fn unpack_state(&mut self, count: usize, prints: &Range<usize>, vars: &mut Vars) -> Vec<CheckedValue> {
        let values = self.unpack(count, vars);
        self.log.replace(prints, vars);
        values
    }

    fn control(&mut self, control: Control, args: &[usize]) -> Result<Vars> {
        Ok(self.builder.apply(Primitive::Control(control), args)?.collect::<Vec<_>>().into_iter())
    }
}

/// The state that is shared by the rewrites of all subgraphs.
struct Rewriter {
    watch: Watch,
    /// The index in `watch.prints` of the next print that the rewrite will meet.
    next_print: usize,
}

impl Rewriter {
    /// Rewrites `graph` inline into `scope`, and returns its outputs.
    fn call(&mut self, scope: &mut GraphRewrite, graph: &Graph, inputs: &[CheckedValue]) -> Result<Vec<CheckedValue>> {
        let mut values = vec![CheckedValue { var: usize::MAX, status: None }; graph.types.len()];
        graph.inputs.iter().zip(inputs).for_each(|(&var, &input)| values[var] = input);
        for equation in &graph.equations {
            let _origin = equation.origin.enter();
            let args: Vec<CheckedValue> = equation.args.iter().map(|&var| values[var]).collect();
            values[equation.results.clone()].copy_from_slice(&self.rewrite_equation(
                scope,
                &equation.primitive,
                &args,
            )?);
        }
        Ok(graph.outputs.iter().map(|&var| values[var]).collect())
    }

    fn rewrite_equation(
        &mut self,
        scope: &mut GraphRewrite,
        primitive: &Primitive,
        args: &[CheckedValue],
    ) -> Result<Vec<CheckedValue>> {
        let vars: Vec<usize> = args.iter().map(|arg| arg.var).collect();
        if let Primitive::Effect(effect) = primitive {
            return self.effect(scope, effect, &vars).map(|()| Vec::new());
        }
        // Primitives that may lower to a kernel are left intact unless they have effects, so that they keep the kernel.
        let needs_rewrite = |control: &&Control| {
            primitive.has_effects()
                || scope.float_check != FloatCheck::None
                    && !matches!(control, Control::Attention(..) | Control::Lists(..))
        };
        if let Some(control) = primitive.control().filter(needs_rewrite) {
            let mut inside = Vec::new();
            primitive.running_graphs().iter().try_for_each(|graph| find_prints(graph, 1, &mut inside))?;
            let prints = self.next_print..self.next_print + inside.len();
            return match control {
                Control::Scan(scan) => self.scan(scope, scan, args, &prints),
                Control::While(while_loop) => self.while_loop(scope, while_loop, args, &prints),
                Control::Switch(branches) => self.switch(scope, branches, args, &prints),
                Control::Remat(..) | Control::CustomVjp(_) | Control::Attention(..) | Control::Lists(..) => {
                    self.call(scope, &primitive.running_graphs()[0], args)
                }
            };
        }
        let results = scope.builder.apply(primitive.clone(), &vars)?;
        let value = |(index, var): (usize, usize)| {
            let ty = scope.builder.ty(var);
            if !scope.has_status(ty) {
                return Ok(CheckedValue { var, status: None });
            } else if *primitive == Primitive::Barrier {
                return Ok(CheckedValue { var, status: args[index].status });
            } else if ty.dtype().is_integer() {
                return Ok(CheckedValue {
                    var,
                    status: floats::integer_result_status(&mut scope.builder, primitive, args)?,
                });
            }
            let blame = |builder: &mut Builder| {
                if !checks_at(&Origin::current())?.floats() {
                    return Ok(None);
                }
                let code = self.watch.add(SiteKind::Equation(primitive.member()), builder.ty(var));
                builder.binary_with(Binary::Add, scope.iteration, code).map(Some)
            };
            Ok(CheckedValue {
                var,
                status: floats::float_result_status(&mut scope.builder, primitive, args, var, blame)?,
            })
        };
        results.enumerate().map(value).collect()
    }

    fn effect(&mut self, scope: &mut GraphRewrite, effect: &Arc<Effect>, args: &[usize]) -> Result<()> {
        if matches!(effect.action, Action::Print { .. }) {
            let index = self.next_print;
            self.next_print += 1;
            return scope.log.print(&mut scope.builder, index, &self.watch.prints[index], args);
        }
        let failing = failing_elements(&mut scope.builder, effect, args)?;
        if scope.builder.ty(failing).len() == 0 {
            return Ok(());
        }
        let code = self.watch.add(SiteKind::Effect(effect.clone()), scope.builder.ty(failing));
        let code = scope.code(code)?;
        scope.log.check(&mut scope.builder, code, failing, args[0])
    }

    /// Rewrites a scan. Each stacked output has one status for all its iterations, which becomes an extra carry.
    fn scan(
        &mut self,
        outer: &mut GraphRewrite,
        scan: &Scan,
        args: &[CheckedValue],
        prints: &Range<usize>,
    ) -> Result<Vec<CheckedValue>> {
        let (init, others) = args.split_at(scan.carries);
        let (stacks, constants) = others.split_at(scan.sliced);
        let status_count = scan.body.output_types().skip(scan.carries).filter(|ty| outer.has_status(ty)).count();
        // The operands of the new scan. It also scans over the positions, which give the iteration number.
        let carries = [outer.pack_state(init, prints), vec![outer.builder.integer(CLEAN); status_count]].concat();
        let positions = outer.builder.apply_one(Primitive::Iota(scan.over.axis, DType::I64), &[])?;
        let sliced: Vec<usize> = [positions].into_iter().chain(stacks.iter().map(|stack| stack.var)).collect();
        let invariants = [outer.statuses(stacks), outer.pack(constants)].concat();

        // The new body.
        let slice_types = outer.types(&sliced).into_iter().map(|ty| ty.unstacked(scan.over.axis.name));
        let types = [outer.types(&carries), slice_types.collect::<Result<_>>()?, outer.types(&invariants)].concat();
        let (mut scope, mut vars) = outer.inner(types);
        let state = scope.unpack_state(scan.carries, prints, &mut vars);
        let earlier_statuses: Vec<usize> = vars.by_ref().take(status_count).collect();
        let mut slices: Vec<usize> = vars.by_ref().take(sliced.len()).collect();
        scope.iteration = scope.builder.binary_with(Binary::Min, slices.remove(0), NO_ITERATION)?;
        let mut slices = scope.with_statuses(slices, &mut vars);
        // A stack has one status for all its slices, so each slice is checked again: this one may be finite.
        for CheckedValue { var, status } in &mut slices {
            if status.is_some() && scope.builder.ty(*var).dtype().is_float() {
                *status = Some(floats::status(&mut scope.builder, *var, *status, None)?);
            }
        }
        let inputs = [state, slices, scope.unpack(constants.len(), &mut vars)].concat();
        let results = self.call(&mut scope, &scan.body, &inputs)?;
        let (next, stacked) = results.split_at(scan.carries);
        let mut outputs = scope.pack_state(next, prints);
        for (old, new) in earlier_statuses.into_iter().zip(scope.statuses(stacked)) {
            outputs.push(scope.builder.binary(Binary::Min, old, new)?);
        }
        outputs.extend(stacked.iter().map(|output| output.var));

        let rewritten =
            Scan { body: scope.finish(outputs), over: scan.over, carries: carries.len(), sliced: sliced.len() };
        let mut vars = outer.control(Control::Scan(rewritten), &[carries, sliced, invariants].concat())?;
        let last = outer.unpack_state(scan.carries, prints, &mut vars);
        let statuses: Vec<usize> = vars.by_ref().take(status_count).collect();
        Ok([last, outer.with_statuses(vars.collect(), &mut statuses.into_iter())].concat())
    }

    /// Rewrites a while loop. XLA's loop condition cannot update the log, so the original condition is evaluated before
    /// the loop and at the end of each iteration, and its result becomes a carry.
    fn while_loop(
        &mut self,
        outer: &mut GraphRewrite,
        while_loop: &While,
        args: &[CheckedValue],
        prints: &Range<usize>,
    ) -> Result<Vec<CheckedValue>> {
        let [condition, body] = &while_loop.graphs;
        let (init, constants) = args.split_at(while_loop.carries);
        let continues = self.call(outer, condition, args)?[0].var;
        // The first two carries are the result of the condition, and the iteration number.
        let carries = [vec![continues, outer.builder.integer(0)], outer.pack_state(init, prints)].concat();
        let operands = [carries.clone(), outer.pack(constants)].concat();

        let (mut scope, mut vars) = outer.inner(outer.types(&operands));
        scope.iteration = vars.by_ref().take(2).last().unwrap_or_default();
        let state = scope.unpack_state(while_loop.carries, prints, &mut vars);
        let constants = scope.unpack(constants.len(), &mut vars);
        let next = self.call(&mut scope, body, &[&state[..], &constants].concat())?;
        // The condition is rewritten a second time, and must write to the same print buffers.
        self.next_print = prints.start;
        let continues = self.call(&mut scope, condition, &[&next[..], &constants].concat())?[0].var;
        self.next_print = prints.end;
        // Stop at the first failed check, because the loop might otherwise never end.
        let has_not_failed = scope.builder.compare_with(scope.log.failure_code(), Compare::Eq, CLEAN)?;
        let continues = scope.builder.binary(Binary::And, continues, has_not_failed)?;
        let iteration = scope.builder.binary_with(Binary::Add, scope.iteration, 1)?;
        let outputs = [
            vec![continues, scope.builder.binary_with(Binary::Min, iteration, NO_ITERATION)?],
            scope.pack_state(&next, prints),
        ];

        let (test, vars) = outer.inner(outer.types(&operands));
        let graphs = [test.finish(vars.take(1).collect()), scope.finish(outputs.concat())];
        let vars = outer.control(Control::While(While { graphs, carries: carries.len() }), &operands)?;
        Ok(outer.unpack_state(while_loop.carries, prints, &mut vars.skip(2).collect::<Vec<_>>().into_iter()))
    }

    fn switch(
        &mut self,
        outer: &mut GraphRewrite,
        branches: &[Arc<Graph>],
        args: &[CheckedValue],
        prints: &Range<usize>,
    ) -> Result<Vec<CheckedValue>> {
        let operands = [outer.pack_state(&args[1..], prints), vec![outer.iteration]].concat();
        let rewrite = |branch: &Arc<Graph>| {
            let (mut scope, mut vars) = outer.inner(outer.types(&operands));
            let inputs = scope.unpack_state(args.len() - 1, prints, &mut vars);
            scope.iteration = vars.next().unwrap_or_default();
            let results = self.call(&mut scope, branch, &inputs)?;
            let outputs = scope.pack_state(&results, prints);
            Ok(scope.finish(outputs))
        };
        let rewritten = branches.iter().map(rewrite).collect::<Result<_>>()?;
        let mut vars = outer.control(Control::Switch(rewritten), &[&[args[0].var], &operands[..]].concat())?;
        Ok(outer.unpack_state(branches[0].outputs.len(), prints, &mut vars))
    }
}
