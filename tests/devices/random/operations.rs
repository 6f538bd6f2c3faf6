//! What a step of a random program can be.
//!
//! A row is a name, how the operation rounds, and a function of a first operand `x`. It takes all
//! else from a [`Draw`], and need not check dtypes or axes: if it gives an error, it is tried on
//! other operands. What it draws must not depend on which float type an operand has.

use axtree::arena::{Arena, Kind, Layout};
use axtree::linalg::{self, Triangle};
use axtree::nn::{self, Attention};
use axtree::prelude::*;
use axtree::{
    LoopOptions, Precision, Ragged, RematPolicy, WindowOptions, cond, custom_vjp, jvp, remat, remat_with, scan_with,
    switch, vjp, vmap_along, while_loop, with_precision,
};

use super::draw::Draw;
use super::rounding::Rounding::{self, Exact, Rounded, Summed};

pub struct Operation {
    pub name: &'static str,
    pub rounding: Rounding,
    pub apply: fn(&NamedArray, &mut Draw) -> Result<NamedArray>,
}

macro_rules! operations {
    ($($name:ident $rounding:ident $apply:expr;)*) => {
        &[$(Operation { name: stringify!($name), rounding: $rounding, apply: $apply }),*]
    };
}

pub const OPERATIONS: &[Operation] = operations! {
    neg Exact |x, _| -x;
    not Exact |x, _| !x;
    abs Exact |x, _| x.abs();
    sign Exact |x, _| x.sign();
    floor Exact |x, _| x.floor();
    ceil Exact |x, _| x.ceil();
    round Exact |x, _| x.round();
    is_nan Exact |x, _| x.is_nan();
    is_finite Exact |x, _| x.is_finite();
    stop_gradient Exact |x, _| x.stop_gradient();
    exp Rounded |x, _| x.exp();
    expm1 Rounded |x, _| x.expm1();
    log Rounded |x, _| x.log();
    log1p Rounded |x, _| x.log1p();
    sqrt Rounded |x, _| x.sqrt();
    rsqrt Rounded |x, _| x.rsqrt();
    tanh Rounded |x, _| x.tanh();
    sin Rounded |x, _| x.sin();
    cos Rounded |x, _| x.cos();
    tan Rounded |x, _| x.tan();
    sigmoid Rounded |x, _| x.sigmoid();
    erf Rounded |x, _| x.erf();
    erf_inv Rounded |x, _| x.erf_inv();
    cast Rounded |x, draw| x.cast(draw.dtype());

    add Rounded |x, draw| x + draw.like(x);
    sub Rounded |x, draw| x - draw.like(x);
    mul Rounded |x, draw| x * draw.like(x);
    div Rounded |x, draw| x / draw.like(x);
    pow Rounded |x, draw| x.pow(draw.like(x));
    atan2 Rounded |x, draw| x.atan2(draw.like(x));
    rem Exact |x, draw| x % draw.like(x);
    maximum Exact |x, draw| x.maximum(draw.like(x));
    minimum Exact |x, draw| x.minimum(draw.like(x));
    clip Exact |x, draw| x.clip(draw.like(x), draw.like(x));
    and Exact |x, draw| x & draw.like(x);
    or Exact |x, draw| x | draw.like(x);
    xor Exact |x, draw| x ^ draw.like(x);
    eq Exact |x, draw| x.eq(draw.like(x));
    ne Exact |x, draw| x.ne(draw.like(x));
    lt Exact |x, draw| x.lt(draw.like(x));
    le Exact |x, draw| x.le(draw.like(x));
    gt Exact |x, draw| x.gt(draw.like(x));
    ge Exact |x, draw| x.ge(draw.like(x));
    where_ Exact |x, draw| draw.within(x.axes(), DType::Bool).where_(x, draw.like(x));

    sum Summed |x, draw| x.sum(&draw.names(x)[..]);
    mean Summed |x, draw| x.mean(&draw.names(x)[..]);
    var Summed |x, draw| x.var(&draw.names(x)[..], draw.below(2));
    logsumexp Summed |x, draw| x.logsumexp(&draw.names(x)[..]);
    softmax Summed |x, draw| x.softmax(draw.name(x)?);
    log_softmax Summed |x, draw| x.log_softmax(draw.name(x)?);
    cumsum Summed |x, draw| x.cumsum(draw.name(x)?);
    prod Summed |x, draw| draw.require(x.size() <= 64).and_then(|()| x.prod(&draw.names(x)[..]));
    cummax Exact |x, draw| x.cummax(draw.name(x)?);
    max Exact |x, draw| x.max(&draw.names(x)[..]);
    min Exact |x, draw| x.min(&draw.names(x)[..]);
    any Exact |x, draw| x.any(&draw.names(x)[..]);
    all Exact |x, draw| x.all(&draw.names(x)[..]);
    argmax Exact |x, draw| x.argmax(draw.name(x)?);
    argmin Exact |x, draw| x.argmin(draw.name(x)?);
    argsort Exact |x, draw| x.argsort(draw.name(x)?);
    sort Exact |x, draw| x.sort(draw.name(x)?);
    top_k Exact |x, draw| draw.part(x).and_then(|top| x.top_k(top.name(), top.size())).map(|(values, _)| values);
    dot Summed |x, draw| x.dot(&draw.beside(x), &draw.names(x)[..]);
    dot_as Summed |x, draw| {
        x.dot_as(&draw.beside(x), &draw.names(x)[..], if x.dtype().is_float() { DType::F32 } else { DType::I32 })
    };
    matrix_product Summed |x, draw| {
        let (inner, columns) = (draw.axis(x)?, draw.new_axis(x)?);
        x.dot(&draw.exactly(&[inner, columns], x.dtype()), inner.name())
    };
    solve_triangular Summed |x, draw| {
        let ((a, rows), triangle) = (well_conditioned(x, draw)?, [Triangle::Lower, Triangle::Upper][draw.below(2)]);
        linalg::solve_triangular(&a, rows, "column", triangle, &bounded(x)?)
    };
    cholesky Summed |x, draw| well_conditioned(x, draw).and_then(|(a, rows)| linalg::cholesky(&a, rows, "column"));
    // Squares hide the signs, which rounding can flip.
    qr Summed |x, draw| {
        let (a, rows) = well_conditioned(x, draw)?;
        let (q, r) = linalg::qr(&a, rows, "column", "inner")?;
        q.square()?.dot(&r.square()?, "inner")
    };
    eigh Summed |x, draw| {
        let (a, rows) = well_conditioned(x, draw)?;
        linalg::eigh(&a, rows, "column").and_then(|(values, vectors)| vectors.square() * values)
    };

    conv Summed |x, draw| convolution(x, draw, false);
    conv_transpose Summed |x, draw| convolution(x, draw, true);
    max_pool Exact |x, draw| window(x, draw).and_then(|(window, options)| x.max_pool(window, &options));
    mean_pool Summed |x, draw| window(x, draw).and_then(|(window, options)| x.mean_pool(window, &options));

    arange Rounded |x, draw| NamedArray::arange(draw.axis(x)?, x.dtype()) + x;
    broadcast Exact |x, draw| x.broadcast([draw.new_axis(x)?]);
    rearrange Exact |x, draw| x.rearrange(&draw.order(x)[..]);
    rename Exact |x, draw| x.rename(draw.name(x)?, draw.new_axis(x)?.name());
    flatten_axes Exact |x, draw| x.flatten_axes(&draw.names(x)[..], "flat");
    unflatten_axis Exact |x, draw| {
        let (axis, parts) = (draw.axis(x)?, 1 + draw.below(4));
        x.unflatten_axis(axis.name(), [("part", parts), (axis.name(), axis.size() / parts)])
    };
    slice Exact |x, draw| {
        let part = draw.part(x)?;
        let start = draw.below(x.axis(part.name())?.size() - part.size() + 1);
        x.slice(part.name(), start..start + part.size())
    };
    strided_slice Exact |x, draw| draw.part(x).and_then(|skipped| x.strided_slice(skipped.name(), skipped.size().., 1 + draw.below(3)));
    pad_edge Exact |x, draw| x.pad_edge(draw.name(x)?, draw.below(5), draw.below(5));
    pad_reflect Exact |x, draw| x.pad_reflect(draw.name(x)?, draw.below(5), draw.below(5));
    concatenate Exact |x, draw| NamedArray::concatenate(draw.name(x)?, [x, &draw.exactly(x.axes(), x.dtype())]);
    stack Exact |x, draw| NamedArray::stack("stack", [x, &draw.exactly(x.axes(), x.dtype())]);
    pad Exact |x, draw| x.pad(draw.name(x)?, draw.below(5), draw.below(5), draw.within(&[], x.dtype()));
    roll Exact |x, draw| x.roll(draw.name(x)?, draw.below(9) as isize - 4);
    flip Exact |x, draw| x.flip(draw.name(x)?);
    // A resized axis keeps its sharding, so its size must divide among eight devices.
    resize_axis Summed |x, draw| resize_axis(x, draw.name(x)?, 8 * draw.below(3), Fill::mean());
    shard Exact |x, draw| draw.sharded(x);

    take Exact |x, draw| draw.axis(x).and_then(|axis| x.take(axis.name(), draw.positions(axis)));
    one_hot Exact |x, draw| x.one_hot(draw.new_axis(x)?, draw.dtype());
    scatter_add Summed |x, draw| scatter(x, draw, NamedArray::scatter_add);
    scatter_set Exact |x, draw| scatter(x, draw, NamedArray::scatter_set);
    scatter_min Exact |x, draw| scatter(x, draw, NamedArray::scatter_min);
    scatter_max Exact |x, draw| scatter(x, draw, NamedArray::scatter_max);
    dynamic_slice_by_row Exact |x, draw| draw.part(x).and_then(|part| x.dynamic_slice([(part, draw.positions(part))]));
    update_slice_by_row Exact |x, draw| {
        let part = draw.part(x)?;
        let update = draw.like(&x.slice(part.name(), ..part.size())?);
        x.update_slice([(part.name(), draw.positions(part))], &update)
    };
    dynamic_slice Exact |x, draw| draw.part(x).and_then(|part| x.dynamic_slice([(part, draw.start(part))]));
    update_slice Exact |x, draw| {
        let part = draw.part(x)?;
        let update = draw.like(&x.slice(part.name(), ..part.size())?);
        x.update_slice([(part.name(), draw.start(part))], &update)
    };

    fold_in Exact |x, draw| Ok(tree_leaves(&draw.key()?.fold_in(x)?)?[0].clone());
    random_bits Exact |x, draw| random::bits(&draw.key()?, x.axes(), draw.dtype());
    randint Exact |x, draw| random::randint(&draw.key()?, x.axes(), -3..draw.below(1000) as i32);
    permutation Exact |x, draw| random::permutation(&draw.key()?, draw.axis(x)?);
    uniform Summed |x, draw| random::uniform(&draw.key()?, x.axes(), draw.dtype(), -2.0..3.0);

    relu Exact |x, _| nn::relu(x);
    gelu Summed |x, _| nn::gelu(x);
    cross_entropy Summed |x, draw| {
        let classes = draw.axis(x)?;
        nn::cross_entropy(x, classes.name(), &draw.positions(classes))
    };
    attention Summed |x, draw| {
        let (position, features) = (draw.axis(x)?, draw.name(x)?);
        draw.require(position.size() <= 64)?;
        let [key, value] = [(); 2].map(|()| draw.exactly(x.axes(), x.dtype()).rename(position.name(), "key"));
        let mask = nn::causal_mask(&NamedArray::arange(position, DType::I32)?, ("key", position.size()))?;
        Attention::new("key", features).mask(&mask).apply(x, &key?, &value?)
    };
    fused_attention Summed |x, draw| {
        let (position, features, keys) = (draw.axis(x)?, draw.name(x)?, Axis::new("key", 128 + draw.below(40)));
        draw.require(!x.has_axis("key"))?;
        let axes: Vec<Axis> = x.axes().iter().map(|&axis| if axis == position { keys } else { axis }).collect();
        let [key, value] = [(); 2].map(|()| draw.exactly(&axes, x.dtype()).clip(-2, 2));
        let attention = Attention::new("key", features).causal(position.name()).window(1 + draw.below(99));
        // A key that is skipped cannot turn a weight of zero into NaN, so these are kept finite.
        let finite = |x: Result<NamedArray>| x.and_then(|x| x.is_nan()?.where_(0, &x));
        attention.query_offset(&NamedArray::scalar(draw.below(99) as i32)).apply(&finite(x.clip(-2, 2))?, &finite(key)?, &finite(value)?)
    };

    vmap Exact |x, draw| {
        let axis = draw.axis(x)?;
        let (starts, part) = (draw.exactly(&[axis], DType::I32), draw.part(x)?);
        vmap(axis.name(), &(x.clone(), starts), |(row, start)| row.dynamic_slice([(part, start)]))
    };
    scan Summed |x, draw| {
        let axis = draw.axis(x)?;
        let rest: Vec<Axis> = x.axes().iter().copied().filter(|&other| other != axis).collect();
        let (first, weight) = (draw.exactly(&rest, x.dtype()), draw.within(&rest, x.dtype()));
        draw.require(axis.size() <= 64)?;
        Ok(scan(axis.name(), &first, x, |state, step| Ok((state.maximum(step)?, (state * &weight)?)))?.1)
    };
    unrolled_scan Exact |x, draw| {
        let (axis, options) = (draw.axis(x)?, LoopOptions::new().reverse().unroll(2 + draw.below(4)));
        let rest: Vec<Axis> = x.axes().iter().copied().filter(|&other| other != axis).collect();
        draw.require(axis.size() <= 64)?;
        Ok(scan_with(axis, &options, &draw.exactly(&rest, x.dtype()), x, |state, step| Ok((step.clone(), state.clone())))?.1)
    };
    remat Rounded |x, draw| remat(|| x * draw.like(x));
    pullback_of_kept_product Summed |x, draw| {
        let mut product = |x: &NamedArray| with_precision(Precision::High, || x.dot(&draw.beside(x), &draw.names(x)[..]));
        let (y, pullback) = vjp(x, |x| remat_with(RematPolicy::KeepProducts, || product(x)))?;
        pullback.call(&draw.exactly(y.axes(), y.dtype()))
    };
    vmap_along Exact |x, draw| vmap_along(draw.new_axis(x)?, x, |x| Ok(x.clone()));
    cond Exact |x, draw| cond(&draw.exactly(&[], DType::Bool), || Ok(x.clone()), || x.flip(draw.name(x)?));
    mapped_switch Exact |x, draw| {
        let axis = draw.axis(x)?;
        let rows = [draw.exactly(&[axis], DType::I32), x.clone(), draw.exactly(x.axes(), x.dtype())];
        vmap(axis.name(), &rows, |[index, a, b]| switch(index, 3, |branch| if branch == 2 { a.minimum(b) } else { Ok([a, b][branch].clone()) }))
    };
    mapped_while Exact |x, draw| {
        let axis = draw.axis(x)?;
        let rows = [draw.exactly(&[axis], DType::I32).clip(0, 3)?, x.clone(), draw.exactly(x.axes(), x.dtype())];
        let rows = [rows[0].clone(), rows[1].stop_gradient()?, rows[2].stop_gradient()?];
        let swap = |[count, a, b]: &[NamedArray; 3]| Ok([(count - 1)?, b.clone(), a.clone()]);
        vmap(axis.name(), &rows, |row| Ok(while_loop(row, |[count, ..]| count.gt(0), swap)?[1].clone()))
    };
    custom_vjp Exact |x, _| custom_vjp(x, |x| Ok((x.floor()?, ())), |(), slope| Ok(slope.clone()));
    tangent_of_dot Summed |x, draw| Ok(jvp(x, &draw.exactly(x.axes(), x.dtype()), |x| x.dot(&draw.beside(x), &draw.names(x)[..]))?.1);

    gradient_of_max Rounded |x, draw| gradient(x, draw, |x, draw| x.max(&draw.names(x)[..]));
    gradient_of_minimum Summed |x, draw| gradient(x, draw, |x, draw| x.minimum(draw.like(x)));
    gradient_of_dot Summed |x, draw| gradient(x, draw, |x, draw| x.dot(&draw.beside(x), &draw.names(x)[..]));
    gradient_of_sort Exact |x, draw| gradient(x, draw, |x, draw| x.sort(draw.name(x)?));
    gradient_of_conv Summed |x, draw| gradient(x, draw, |x, draw| convolution(x, draw, false));
    second_gradient_of_max_pool Summed |x, draw| {
        let squares = |x: &NamedArray, draw: &mut Draw| window(x, draw).and_then(|(window, options)| x.max_pool(window, &options))?.square();
        grad(x, |x| gradient(x, draw, squares)?.sum(..))
    };
    gradient_of_remat Summed |x, draw| gradient(x, draw, |x, _| remat(|| x.sin()));

    ragged_filter Exact |x, draw| {
        draw.require(x.axes().len() == 1)?;
        let offsets = draw.exactly(&[Axis::new("list", 4)], DType::I32).clip(0, x.size())?.sort("list")?;
        let bound = draw.within(&[], x.dtype());
        Ragged::from_offsets(&offsets, x, x.axes()[0].name())?.filter(|element| element.le(&bound))?.max()
    };
    ragged_sum Summed |x, draw| {
        draw.require(x.axes().len() == 1)?;
        let offsets = draw.exactly(&[Axis::new("list", 4)], DType::I32).clip(0, x.size())?.sort("list")?;
        let lists = Ragged::from_offsets(&offsets, x, x.axes()[0].name())?;
        lists.select(&lists.sizes()?.gt(0)?)?.sum()
    };
    arena Exact |x, _| {
        // Only a large arena takes care to read before it writes.
        let idle = NamedArray::placeholder([("idle", 1 << 15)], x.dtype())?;
        let mut arena = Arena::new(&Layout::new().add("x", Kind::fixed(), x)?.add("idle", Kind::fixed(), &idle)?, 0, 0)?;
        arena.write("x", x)?;
        arena.read("x")
    };
};

/// `x` between -1 and 1, with no NaN.
fn bounded(x: &NamedArray) -> Result<NamedArray> {
    x.is_finite()?.where_(x, 0)?.tanh()
}

/// Matrices made from `x` whose eigenvalues are positive and far apart, and the name of their rows.
fn well_conditioned(x: &NamedArray, draw: &mut Draw) -> Result<(NamedArray, &'static str)> {
    let rows = draw.axis(x)?;
    draw.require(rows.size() <= 8 && x.size() <= 4096)?;
    let (entries, positions) = (bounded(x)?, NamedArray::arange(rows, DType::I32)?);
    let outer = (entries.dot(&entries.rename(rows.name(), "column")?, [])? / 16)?;
    let diagonal = (positions.one_hot(("column", rows.size()), DType::I32) * (positions + 1)?)?;
    Ok(((outer + diagonal.cast(x.dtype()))?, rows.name()))
}

/// A small window along some axes of `x`, and a way for it to move.
fn window(x: &NamedArray, draw: &mut Draw) -> Result<(Vec<Axis>, WindowOptions)> {
    let window: Vec<Axis> = draw.names(x).into_iter().map(|name| Axis::new(name, 1 + draw.below(3))).collect();
    let [before, after] = [(); 2].map(|()| window.iter().map(|axis| draw.below(axis.size())).collect::<Vec<_>>());
    Ok((window, WindowOptions::new().stride(1 + draw.below(3)).padding(&before[..], &after[..])))
}

/// Each axis of `x` outside the window is a batch, a channel or a group.
fn convolution(x: &NamedArray, draw: &mut Draw, transposed: bool) -> Result<NamedArray> {
    let (mut axes, options) = window(x, draw)?;
    let (spatial, mut channels): (Vec<&str>, _) = (axes.iter().map(Axis::name).collect(), Vec::new());
    for &axis in x.axes().iter().filter(|axis| !spatial.contains(&axis.name())) {
        let role = draw.below(3);
        axes.extend((role > 0).then_some(axis));
        channels.extend((role > 1).then_some(axis.name()));
    }
    axes.extend(draw.new_axis(x).ok());
    // Whether padding counts as zeros that an infinity turns into NaN is up to the platform.
    let (x, kernel) = (bounded(x)?, bounded(&draw.exactly(&axes, x.dtype()))?);
    let options = options.dilation(1 + draw.below(2));
    match transposed {
        true => x.conv_transpose(&kernel, &spatial[..], &channels[..], &options),
        false => x.conv(&kernel, &spatial[..], &channels[..], &options),
    }
}

fn scatter(
    x: &NamedArray,
    draw: &mut Draw,
    write: fn(&NamedArray, &str, &NamedArray, NamedArray) -> Result<NamedArray>,
) -> Result<NamedArray> {
    let axis = draw.axis(x)?;
    let positions = draw.positions(axis);
    write(x, axis.name(), &positions, draw.like(&x.take(axis.name(), &positions)?))
}

/// What `x` gets of a drawn cotangent of `f(x)`.
fn gradient(
    x: &NamedArray,
    draw: &mut Draw,
    f: fn(&NamedArray, &mut Draw) -> Result<NamedArray>,
) -> Result<NamedArray> {
    grad(x, |x| {
        let y = f(x, draw)?;
        (draw.like(&y) * y)?.sum(..)
    })
}
