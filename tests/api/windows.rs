//! Convolution and pooling. The `golden` tests have their values from Haliax and JAX.

use axtree::prelude::*;
use axtree::{ErrorKind, Tolerance, WindowOptions, assert_close, bf16};

use crate::common::{array, assert_fails, counting, floats};

fn plain() -> WindowOptions {
    WindowOptions::new()
}

#[test]
fn an_axis_that_both_operands_have_is_matched() -> Result<()> {
    let x = array(&[1.0f32, 2.0, 3.0, 10.0, 20.0, 30.0], [("channel", 2), ("time", 3)]);
    let kernel = array(&[1.0f32, 1.0, 1.0, -1.0], [("time", 2), ("channel", 2)]);
    let depthwise = x.conv(&kernel, "time", [], &plain())?;
    assert_eq!(depthwise.to_string(), "f32[channel=2, time=2] [[3.0, 5.0], [-10.0, -10.0]]");
    assert_eq!(floats(&x.conv(&kernel, "time", "channel", &plain())?), [-7.0, -5.0]);
    Ok(())
}

#[test]
fn several_channel_axes_act_as_their_flattened_one() -> Result<()> {
    let x = counting(&[("head", 2), ("time", 4), ("size", 3)]);
    let kernel = counting(&[("p", 2), ("size", 3), ("time", 2), ("q", 2), ("head", 2)]);
    let result = x.conv(&kernel, "time", ["head", "size"], &plain())?;
    assert_eq!(format!("{result:?}"), "f32[p=2, q=2, time=3]");
    let flat = |array: &NamedArray| array.flatten_axes(["head", "size"], "channel");
    let expected = flat(&x)?.conv(&flat(&kernel)?.flatten_axes(["p", "q"], "out")?, "time", "channel", &plain())?;
    assert_close(&result.flatten_axes(["p", "q"], "out")?, &expected, Tolerance::new(0.0, 0.0));
    Ok(())
}

#[test]
fn large_depthwise_and_pointwise_kernels_have_the_gradients_of_plain_products() -> Result<()> {
    // Small whole numbers, whose sums are exact in any order.
    let numbers = |axes: &[(&str, usize)]| (counting(axes) % 7.0)? - 3.0;
    let x = numbers(&[("batch", 4), ("time", 300), ("channel", 64)])?;
    for (kernel, channels) in
        [(&[("time", 3), ("channel", 64)][..], &[][..]), (&[("time", 1), ("channel", 64), ("out", 32)], &["channel"])]
    {
        let slopes = jit(|inputs: &(NamedArray, NamedArray)| {
            let by_products = |(x, kernel): &(NamedArray, NamedArray)| {
                let taps = kernel.axis("time")?.size();
                let term =
                    |tap| x.strided_slice("time", tap..tap + 301 - taps, 2)?.dot(&kernel.take("time", tap)?, channels);
                (1..taps).try_fold(term(0)?, |sum, tap| sum + term(tap))?.square()?.sum(..)
            };
            let convolved =
                grad(inputs, |(x, kernel)| x.conv(kernel, "time", channels, &plain().stride(2))?.square()?.sum(..))?;
            Ok((convolved, grad(inputs, by_products)?))
        });
        let (convolved, expected) = slopes.call(&(x.clone(), numbers(kernel)?))?;
        assert_close(&convolved, &expected, Tolerance::new(0.0, 0.0));
    }
    Ok(())
}

#[test]
fn windows_of_16_bit_floats_are_summed_in_f32() -> Result<()> {
    for dtype in [DType::BF16, DType::F16] {
        let ones = NamedArray::ones([("time", 64), ("channel", 64)], dtype)?;
        assert_eq!(floats(&ones.conv(&ones, "time", "channel", &plain())?.cast(DType::F32)?), [4096.0]);
        assert_eq!(floats(&ones.mean_pool(ones.axes(), &plain())?.cast(DType::F32)?), [1.0]);
    }
    // One entry is the maximum of 512 windows.
    let mut peak = vec![bf16::ZERO; 1023];
    peak[511] = bf16::ONE;
    let slopes = grad(&array(&peak, [("time", 1023)]), |x| x.max_pool([("time", 512)], &plain())?.sum(..))?;
    assert_eq!(slopes.to_vec::<bf16>()?[511].to_f32(), 512.0);
    Ok(())
}

#[test]
fn an_empty_batch_or_no_channels_give_zeros() -> Result<()> {
    let kernel = counting(&[("time", 2), ("channel", 2)]);
    let nothing = counting(&[("batch", 0), ("time", 3), ("channel", 2)]);
    let slopes = grad(&kernel, |kernel| nothing.conv(kernel, "time", "channel", &plain())?.sum(..))?;
    assert_eq!(floats(&slopes), [0.0; 4]);
    let no_channels = counting(&[("time", 3), ("channel", 0)]);
    assert_eq!(floats(&no_channels.conv(&no_channels, "time", "channel", &plain().padding(1, 0))?), [0.0; 2]);
    assert_eq!(nothing.max_pool([("time", 2)], &plain())?.size(), 0);
    Ok(())
}

#[test]
fn pooling_ignores_the_padding_in_every_dtype() -> Result<()> {
    let (window, padded) = ([("time", 2)], plain().padding(1, 1));
    let negative = array(&[-3i8, -128, -128], [("time", 3)]);
    assert_eq!(negative.max_pool(window, &padded)?.to_vec::<i8>()?, [-3, -3, -128, -128]);
    assert_eq!(floats(&negative.mean_pool(window, &padded)?), [-3.0, -65.5, -128.0, -128.0]);
    let flags = array(&[false, true], [("time", 2)]);
    assert_eq!(flags.max_pool(window, &padded)?.to_vec::<bool>()?, [false, true, true]);
    let odd = array(&[f32::NEG_INFINITY, 1.0, f32::NAN, 2.0], [("time", 4)]);
    assert_eq!(odd.max_pool(window, &padded)?.to_string(), "f32[time=5] [-inf, 1.0, NaN, NaN, 2.0]");
    Ok(())
}

#[test]
fn both_modes_of_derivative_follow_the_first_maximum_of_each_window() -> Result<()> {
    let x = array(&[0.0, 1.0, 0.0, 0.0, f32::NAN, 1.0, 1.0, 0.0, 0.0, 2.0], [("y", 2), ("x", 5)]);
    let pool = |x: &NamedArray| x.max_pool([("x", 3), ("y", 2)], &plain());
    assert_eq!(floats(&grad(&x, |x| pool(x)?.sum(..))?), [0.0, 2.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0]);
    assert_eq!(floats(&axtree::jvp(&x, &counting(&[("y", 2), ("x", 5)]), pool)?.1), [1.0, 1.0, 4.0]);
    Ok(())
}

#[test]
fn a_convolution_that_does_not_fit_says_why() {
    let x = counting(&[("time", 4), ("channel", 4)]);
    let kernel = counting(&[("time", 3), ("channel", 4), ("out", 6)]);
    let conv = |options: WindowOptions| x.conv(&kernel, "time", "channel", &options);
    let (axis, invalid) = (ErrorKind::Axis, ErrorKind::InvalidArgument);
    assert_fails(conv(plain().dilation(2)), axis, &["conv", "spans 5 entries", "time=4"]);
    assert_fails(conv(plain().stride(0)), invalid, &["stride", "is 0"]);
    assert_fails(conv(plain().stride([1, 1])), invalid, &["stride [1, 1]", "spatial axes, 1"]);
    assert_fails(conv(plain().padding(usize::MAX, 0)), invalid, &["padding"]);
    assert_fails(conv(plain().dilation(1 << 30).same_padding()), axis, &["spans over"]);
    assert_fails(conv(plain().output_padding(1)), invalid, &["conv_transpose"]);
    assert_fails(conv(plain().groups(0)), axis, &["0 groups"]);
    assert_fails(conv(plain().groups(4)), axis, &["out=6", "4 groups"]);
    assert_fails(conv(plain().groups(2)), axis, &["needs channel=2"]);
    assert_fails(x.conv(&kernel, "time", [], &plain().groups(2)), axis, &["one axis of input channels"]);
    assert_fails(x.conv(&kernel, [], "channel", &plain()), axis, &["1 to 3 spatial axes"]);
    assert_fails(x.conv(&kernel, "time", "time", &plain()), axis, &["both"]);
    assert_fails(x.conv(&counting(&[("time", 2)]), "time", "channel", &plain()), axis, &["kernel", "`channel`"]);
    let narrow = counting(&[("time", 2), ("channel", 3)]);
    assert_fails(x.conv(&narrow, "time", "channel", &plain()), axis, &["size of `channel`"]);
    assert_fails(x.conv(&counting(&[("time", 0)]), "time", [], &plain()), axis, &["empty"]);
    let whole = array(&[1, 2], [("time", 2)]);
    assert_fails(whole.conv(&whole, "time", [], &plain()), ErrorKind::DType, &["floats"]);
    let cropped = x.conv_transpose(&kernel, "time", "channel", &plain().padding(3, 3));
    assert_fails(cropped, axis, &["conv_transpose", "leaves nothing of the 6 entries"]);
}

#[test]
fn pooling_that_does_not_fit_says_why() {
    let x = counting(&[("time", 4)]);
    assert_fails(x.max_pool([("time", 5)], &plain()), ErrorKind::Axis, &["max_pool", "time=4"]);
    assert_fails(x.mean_pool([("space", 2)], &plain()), ErrorKind::Axis, &["mean_pool", "`space`"]);
    assert_fails(x.max_pool([("time", 2), ("time", 2)], &plain()), ErrorKind::Axis, &["twice"]);
    assert_fails(
        x.max_pool([("time", 2)], &plain().padding(0, 2)),
        ErrorKind::InvalidArgument,
        &["pad by less than 2"],
    );
    assert_fails(x.max_pool([("time", 2)], &plain().dilation(2)), ErrorKind::InvalidArgument, &["dilation"]);
}
