//! `scan` and `custom_gradient`.

use std::cell::RefCell;

use nnscript_core::nn::{self, GradientRule, ScanOptions, Scanned};
use nnscript_core::{DType, Tensor};
use rhai::{Array, Dynamic, FnPtr};

use super::tree::{Leaves, Tree};
use crate::bindings::calls::call::{Call, Site};
use crate::bindings::calls::convert::{Tensors, is_tensor, make_tensor, one_or_array};
use crate::bindings::calls::natives::Natives;
use crate::bindings::calls::registry::{Function, function};
use crate::bindings::calls::types::describe;
use crate::fault::{Fault, Result};

/// The native function behind the closure that `custom_gradient` gives.
const WITH_GRADIENT: &str = "call_with_custom_gradient";

pub(super) fn functions() -> Vec<Function> {
    vec![
        function(
            "scan(f, init, xs = (), length = (), reverse = false, #{ axis: 0 })",
            "Runs `|carry, x| [carry, y]` over the steps of `xs`, and gives `[carry, ys]`. Each \
             may be an array or a map of tensors. It is recorded and planned once, whatever the \
             length.",
            scan,
        ),
        function(
            "custom_gradient(f)",
            "A closure like `|x, ..| [y, |upstream| gradient]`, which gives only `y`. The rule \
             gives a gradient for each tensor among the arguments, in an array if there are \
             several.",
            |call| {
                let mut wrapped = FnPtr::new(WITH_GRADIENT)?;
                wrapped.add_curry(call.get::<FnPtr>("f")?.into());
                Ok(wrapped)
            },
        ),
        function(
            "closure.apply(..)",
            "The same as `closure.call(..)`.",
            |call| {
                let closure = call.site.convert(&call.positional[0], "it")?;
                call.site
                    .invoke(&closure, "|x, ..|", call.positional[1..].to_vec())
            },
        )
        .variadic(),
    ]
}

pub(in crate::bindings) fn install(natives: &mut Natives) {
    natives.add_for_any_arguments(WITH_GRADIENT, with_gradient);
}

/// The two parts of `[a, b]`, which a closure should have given as `form`.
fn pair(result: &Dynamic, form: &str) -> Result<[Dynamic; 2]> {
    let items = result
        .as_array_ref()
        .ok()
        .and_then(|items| items.clone().try_into().ok());
    items.ok_or_else(|| {
        Fault::argument(format!(
            "the closure must give {form}, not {}",
            describe(result)
        ))
    })
}

/// The tensors in a part of a scan, which may have nothing else but `()`.
fn scan_part(site: Site, value: &Dynamic, what: &str) -> Result<(Tree, Vec<Tensor>)> {
    let mut tensors = Vec::new();
    let tree = Tree::of(site, value, Leaves::Numbers, &mut tensors)?;
    if let Some(other) = tree.others().into_iter().find(|other| !other.is_unit()) {
        return Err(Fault::argument(format!(
            "a scan's {what} must be made of tensors, but has {}",
            describe(other)
        )));
    }
    Ok((tree, tensors))
}

fn scan(call: &Call) -> Result<Array> {
    let site = call.site;
    let cell: FnPtr = call.get("f")?;
    let (step_tree, sequences) = scan_part(site, &call.get("xs")?, "xs")?;
    let mut init: Dynamic = call.get("init")?;
    if init.is_int() && sequences.iter().any(|sequence| sequence.dtype().is_float()) {
        init = Dynamic::from(make_tensor(&init, Some(DType::F32), site.engine())?);
    }
    let (carry_tree, carry) = scan_part(site, &init, "init")?;
    let mut options = ScanOptions::along(call.get("axis")?);
    options.reverse = call.get("reverse")?;
    options.length = call.get("length")?;

    let output_tree = RefCell::new(Tree::Other(Dynamic::UNIT));
    let step = |carry: &[Tensor], step: &[Tensor]| {
        let result = site.invoke(
            &cell,
            "|carry, x|",
            [carry_tree.fill(carry)?, step_tree.fill(step)?],
        )?;
        let [carry, outputs] = pair(&result, "[carry, y]")?;
        let (tree, carry) = scan_part(site, &carry, "carry")?;
        if tree.key() != carry_tree.key() {
            return Err(Fault::argument(
                "a scan's carry must keep the arrays and the keys of its init",
            ));
        }
        let (tree, outputs) = scan_part(site, &outputs, "y")?;
        output_tree.replace(tree);
        Ok(Scanned { carry, outputs })
    };
    let scanned = nn::scan(site.engine(), &carry, &sequences, options, |carry, x| {
        site.run.relay.send(step(carry, x))
    })?;
    Ok(vec![
        carry_tree.fill(&scanned.carry)?,
        output_tree.into_inner().fill(&scanned.outputs)?,
    ])
}

fn with_gradient(site: Site, mut arguments: Vec<Dynamic>) -> Result<Dynamic> {
    let function: FnPtr =
        site.convert(arguments.first().unwrap_or(&Dynamic::UNIT), "the function")?;
    drop(arguments.remove(0));
    let places = Vec::from_iter((0..arguments.len()).filter(|&place| is_tensor(&arguments[place])));
    let inputs = places
        .iter()
        .map(|&place| site.convert(&arguments[place], "it"))
        .collect::<Result<Vec<Tensor>>>()?;
    let relay = &site.run.relay;

    let forward = |inputs: &[Tensor]| {
        for (&place, input) in places.iter().zip(inputs) {
            arguments[place] = Dynamic::from(input.clone());
        }
        let [outputs, rule] = pair(
            &site.invoke(&function, "|x, ..|", arguments)?,
            "[y, |upstream| gradient]",
        )?;
        let rule: FnPtr = site.convert(&rule, "a custom gradient's rule")?;
        let gradients = move |upstream: &[Tensor]| {
            let gradients = site.invoke(&rule, "|upstream|", [one_or_array(upstream.to_vec())])?;
            Ok(site
                .convert::<Tensors>(&gradients, "what a custom gradient's rule gives")?
                .0)
        };
        let rule: GradientRule = Box::new(move |upstream| relay.send(gradients(upstream)));
        Ok((site.convert::<Tensors>(&outputs, "y")?.0, rule))
    };
    Ok(one_or_array(nn::custom_gradient(&inputs, |inputs| {
        relay.send(forward(inputs))
    })?))
}
