//! Generated kernels: how many the driver holds, and how long they are. `ptxas` and `nvdisasm` must be on the path.

use std::ffi::{CStr, c_char};
use std::process::Command;

use nnscript_core::{Plan, Workspace};

use super::*;

fn run_planned(
    inputs: &[Tensor],
    function: impl Fn(&[Tensor]) -> Result<Vec<Tensor>>,
) -> Result<()> {
    let engine = inputs[0].engine();
    let mut plan = Plan::record(
        engine,
        &Vec::from_iter(inputs.iter().map(Tensor::spec)),
        function,
    )?;
    plan.run(&mut Workspace::new(engine, plan.workspace_bytes())?, inputs)
        .map(drop)
}

#[test]
fn other_sizes_and_constants_need_no_other_module() -> Result<()> {
    let driver = StandIn::with_memory(100 * MB);
    let engine = open();
    let compute = |size: usize| {
        let values = vec![1.0f32; 4 * size * size];
        let inputs = [
            engine.tensor([size, 4 * size], &values)?,
            engine.tensor([4 * size], &values[..4 * size])?,
        ];
        run_planned(&inputs, |x| {
            Ok(vec![x[0].add(&x[1])?.mul(size as f64)?.tanh()?])
        })
    };
    compute(2)?;
    assert_eq!(
        driver.during(["modules loaded"], || (3..40)
            .try_for_each(compute)
            .unwrap()),
        [0]
    );
    Ok(())
}

#[test]
fn a_thousand_different_models_leave_the_count_of_modules_flat() -> Result<()> {
    let driver = StandIn::with_memory(100 * MB);
    let engine = open();
    let x = engine.ones([2, 4], DType::F32)?;
    let loaded = driver.count("modules loaded");
    for number in 0..1000 {
        let mut layers = Model::sequential(&engine, [4]).add(Dense::new(4));
        // The digits of its number choose the activations that are fused into its matmul.
        for place in 0..5 {
            layers = layers.add([Relu, Tanh, Sigmoid, Activation::Elu][number >> (2 * place) & 3]);
        }
        assert_eq!(*layers.build()?.predict(&x)?.shape(), [2, 4]);
        assert!(driver.count("modules") <= 256);
    }
    assert!(driver.count("modules loaded") >= loaded + 1000);
    Ok(())
}

/// The instructions for sm_90 of the largest launch in `body`, up to its last `EXIT`. What follows that is for the
/// rare operands of a division or a square root.
fn instructions_of(driver: &StandIn, name: &str, body: impl FnOnce() -> Result<()>) -> usize {
    driver.call::<bool, *const c_char>("stand_in_largest_kernel", true);
    body().unwrap();
    // SAFETY: it is a C string, which lasts until the next launch.
    let text = unsafe {
        CStr::from_ptr(driver.call::<bool, *const c_char>("stand_in_largest_kernel", false))
    };
    assert!(text.to_string_lossy().contains(".entry fusion("));
    let [ptx, cubin] =
        ["ptx", "cubin"].map(|kind| format!("{}/{name}.{kind}", env!("CARGO_TARGET_TMPDIR")));
    std::fs::write(&ptx, text.to_bytes()).unwrap();
    assert!(
        Command::new("ptxas")
            .args(["-arch=sm_90", "-o", &cubin, &ptx])
            .status()
            .unwrap()
            .success()
    );
    let listing = String::from_utf8(
        Command::new("nvdisasm")
            .args(["-c", &cubin])
            .output()
            .unwrap()
            .stdout,
    )
    .unwrap();
    let instructions = Vec::from_iter(
        listing
            .lines()
            .filter(|line| line.trim_start().starts_with("/*") && line.ends_with(';')),
    );
    let count = instructions
        .iter()
        .rposition(|line| line.contains("EXIT"))
        .unwrap()
        + 1;
    println!("{name}: {count} instructions for four elements");
    count
}

#[test]
fn generated_code_is_as_short_as_compiled_code() -> Result<()> {
    let driver = StandIn::with_memory(100 * MB);
    let engine = open();
    let inputs = [
        engine.ones([256, 256], DType::F32)?,
        engine.ones([256], DType::F32)?,
    ];
    let bias = || run_planned(&inputs, |x| Ok(vec![x[0].add(&x[1])?.relu()?]));
    assert!(instructions_of(&driver, "bias_relu", bias) <= 50);

    let weight = Variable::new(&inputs[0].add(1.0)?)?;
    let optimizer = nnscript_core::train::Optimizer::from(Adam::new()).build(&engine, &[weight])?;
    let update = || run_planned(&inputs, |x| optimizer.apply(&x[..1]).map(|()| Vec::new()));
    // The first also fills the optimizer's state.
    update()?;
    assert!(instructions_of(&driver, "adam", update) <= 200);
    Ok(())
}
