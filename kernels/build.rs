//! Tells the crate whether it is optimized. If it is not, plain XLA is far faster than these kernels.

fn main() {
    let is_optimized = std::env::var("OPT_LEVEL").is_ok_and(|level| level == "2" || level == "3");
    println!("cargo::rustc-env=AXTREE_KERNELS_OPTIMIZED={}", if is_optimized { "yes" } else { "" });
    println!("cargo::rerun-if-changed=build.rs");
}
