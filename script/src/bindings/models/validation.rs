//! Judging a model fairly: splitting rows into folds, and counting its confusions.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use nnscript_core::{DType, Tensor};
use rhai::{Array, Dynamic};

use crate::bindings::calls::call::Call;
use crate::bindings::calls::convert::map;
use crate::bindings::calls::registry::{Function, function};
use crate::bindings::data::tables::make_column;
use crate::fault::{Fault, Result};

pub(crate) fn functions() -> Vec<Function> {
    vec![
        function(
            "k_fold(n, k, #{ stratify, groups, time_ordered: false })",
            "An array of `k` shuffled `#{ train, test }` splits of `n` rows. `stratify` spreads \
             each label evenly, `groups` keeps each group on one side, and `time_ordered` tests \
             only on what comes after the training rows.",
            k_fold,
        ),
        function(
            "confusion_matrix(labels, predicted, num_classes = ())",
            "Counts of class ids, with a row for each true class.",
            confusion_matrix,
        ),
    ]
}

fn k_fold(call: &Call) -> Result<Array> {
    let n: usize = call.get("n")?;
    let k: usize = call.get("k")?;
    let labels = kinds(call, "stratify", n)?;
    let groups = kinds(call, "groups", n)?;
    let time_ordered = call.get("time_ordered")?;
    if [labels.is_some(), groups.is_some(), time_ordered]
        .into_iter()
        .filter(|&given| given)
        .count()
        > 1
    {
        return Err(call.misuse("k_fold takes only one of stratify, groups and time_ordered"));
    }
    // In time order, the first part is only ever trained on.
    if k < 2 || k > n.saturating_sub(usize::from(time_ordered)) {
        return Err(call.misuse(format!(
            "{n} rows cannot be split into {k} folds: there must be at least 2, each with a row"
        )));
    }
    let split = |train, test| {
        Dynamic::from(map([
            ("train", Dynamic::from::<Tensor>(train)),
            ("test", Dynamic::from::<Tensor>(test)),
        ]))
    };
    if time_ordered {
        let size = n / (k + 1);
        let rows = |from: usize, to: usize| {
            call.engine()
                .arange(from as f64, to as f64, 1.0, DType::I32)
        };
        let starts = (1..=k).rev().map(|folds_left| n - folds_left * size);
        return starts
            .map(|start| Ok(split(rows(0, start)?, rows(start, start + size)?)))
            .collect();
    }

    let order = call.engine().permutation(n)?.to_vec::<i32>()?;
    let shuffled = order.iter().map(|&row| row as usize).collect();
    let folds = match groups {
        Some(groups) => whole_groups(shuffled, &groups, k)?,
        None => dealt(shuffled, labels.as_deref(), k),
    };
    let side = |fold, is_test| {
        let rows: Vec<i32> = order
            .iter()
            .copied()
            .filter(|&row| (folds[row as usize] == fold) == is_test)
            .collect();
        call.engine().tensor([rows.len()], &rows)
    };
    (0..k)
        .map(|fold| Ok(split(side(fold, false)?, side(fold, true)?)))
        .collect()
}

/// Each row's fold, dealt out like cards: label by label, if there are labels.
fn dealt(mut shuffled: Vec<usize>, labels: Option<&[usize]>, k: usize) -> Vec<usize> {
    if let Some(labels) = labels {
        shuffled.sort_by_key(|&row| labels[row]);
    }
    let mut folds = vec![0; shuffled.len()];
    for (turn, row) in shuffled.into_iter().enumerate() {
        folds[row] = turn % k;
    }
    folds
}

/// Each row's fold, where the largest group left goes to the smallest fold so far.
fn whole_groups(shuffled: Vec<usize>, groups: &[usize], k: usize) -> Result<Vec<usize>> {
    let mut sizes = vec![0; groups.len()];
    let mut turns = Vec::new();
    for group in shuffled.into_iter().map(|row| groups[row]) {
        turns.extend((sizes[group] == 0).then_some(group));
        sizes[group] += 1;
    }
    if turns.len() < k {
        return Err(Fault::argument(format!(
            "{} groups cannot be split into {k} folds",
            turns.len()
        )));
    }
    turns.sort_by_key(|&group| Reverse(sizes[group]));
    let mut loads = vec![0; k];
    let mut fold_of_group = vec![0; groups.len()];
    for group in turns {
        fold_of_group[group] = (0..k).min_by_key(|&fold| loads[fold]).unwrap_or(0);
        loads[fold_of_group[group]] += sizes[group];
    }
    Ok(groups.iter().map(|&group| fold_of_group[group]).collect())
}

/// For each of `n` rows, a number that rows of the same label or group share.
fn kinds(call: &Call, name: &str, n: usize) -> Result<Option<Vec<usize>>> {
    let Some(values) = call.get::<Option<Dynamic>>(name)? else {
        return Ok(None);
    };
    let column = make_column(call.site, name.to_owned(), &values)?;
    if column.len() != n {
        return Err(Fault::shape(format!(
            "{name} has {} values, but there are {n} rows",
            column.len()
        )));
    }
    let mut seen = BTreeMap::new();
    let kind = |row| {
        let text = column.text(row);
        let next = seen.len();
        let text =
            text.ok_or_else(|| Fault::argument(format!("{name} has no value at index {row}")))?;
        Ok(*seen.entry(text).or_insert(next))
    };
    (0..n).map(kind).collect::<Result<_>>().map(Some)
}

fn confusion_matrix(call: &Call) -> Result<Tensor> {
    let labels = class_ids(call, "labels")?;
    let predicted = class_ids(call, "predicted")?;
    if labels.len() != predicted.len() {
        return Err(Fault::shape(format!(
            "there are {} labels, but {} predictions",
            labels.len(),
            predicted.len()
        )));
    }
    let seen = labels
        .iter()
        .chain(&predicted)
        .max()
        .map_or(0, |&largest| largest + 1);
    let classes = call.get::<Option<usize>>("num_classes")?.unwrap_or(seen);
    if seen > classes {
        return Err(Fault::argument(format!(
            "there is a class id {}, but num_classes is {classes}",
            seen - 1
        )));
    }
    let mut counts = BTreeMap::new();
    for pair in labels.into_iter().zip(predicted) {
        *counts.entry(pair).or_insert(0.0) += 1.0;
    }
    let count = |cell| {
        counts
            .get(&(cell / classes, cell % classes))
            .copied()
            .unwrap_or(0.0)
    };
    Ok(call
        .engine()
        .tensor_from_fn([classes, classes], DType::I32, count)?)
}

fn class_ids(call: &Call, name: &str) -> Result<Vec<usize>> {
    let tensor: Tensor = call.get(name)?;
    let help = "turn probabilities or one-hot rows into ids with argmax(-1), or a single \
        probability with p > 0.5";
    let ([_] | [_, 1]) = *tensor.shape() else {
        return Err(Fault::shape(format!(
            "{name} must be one class id for each row, not the shape {}",
            tensor.shape()
        ))
        .help(help));
    };
    let id = |(row, value): (usize, f64)| {
        if f64::from(value as u32) == value {
            Ok(value as usize)
        } else {
            Err(Fault::argument(format!(
                "{name}[{row}] is {}, which is not a class id",
                value as f32
            ))
            .help(help))
        }
    };
    tensor
        .to_f64_vec()?
        .into_iter()
        .enumerate()
        .map(id)
        .collect()
}
