//! What the datasets share that read a folder of files for each class: finding the files, their
//! labels, and the split for validation.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use nnscript_core::train::{Batch, Data};
use nnscript_core::{DType, Engine, Tensor};
use nnscript_io::formats::folder::{Kind, Walker};
use nnscript_io::names;
use nnscript_io::table::composed;
use rhai::{Array, Dynamic};

use super::{Batches, User};
use crate::bindings::calls::call::Call;
use crate::bindings::calls::registry::{Function, function};
use crate::bindings::data::images::choice;
use crate::fault::{Fault, Result};
use crate::rhai_workarounds::views;

#[derive(Clone, Copy, PartialEq)]
enum LabelMode {
    Int,
    Categorical,
    Binary,
}

/// The files of one dataset.
#[derive(Clone)]
pub(super) struct Files {
    pub paths: Arc<[PathBuf]>,
    /// One for each path, unless there is no `label_mode`.
    labels: Rc<[u32]>,
    label_mode: Option<LabelMode>,
    class_names: Rc<[String]>,
    pub batch_size: usize,
}

impl Files {
    /// The batch of these `rows`, whose contents are `x`.
    pub fn batch(&self, x: Tensor, rows: &[usize]) -> nnscript_core::Result<Batch> {
        let engine = x.engine();
        let label = |at: usize| self.labels[rows[at]];
        let classes = self.class_names.len();
        let y = self.label_mode.map(|mode| match mode {
            LabelMode::Int => {
                engine.tensor_from_fn([rows.len()], DType::I32, |at| label(at).into())
            }
            LabelMode::Binary => {
                engine.tensor_from_fn([rows.len(), 1], DType::F32, |at| label(at).into())
            }
            LabelMode::Categorical => {
                engine.tensor_from_fn([rows.len(), classes], DType::F32, |at| {
                    (label(at / classes) as usize == at % classes).into()
                })
            }
        });
        Ok(Batch::new(&[x], y.transpose()?.as_slice()))
    }
}

pub(super) fn properties() -> [Function; 3] {
    [
        function(
            "data.class_names",
            "The classes of a dataset from a folder, in the order of their ids.",
            |call| {
                let names = dataset(call)?.class_names;
                Ok(views::array(call.site, names.len(), move |id| {
                    names[id].as_str().into()
                }))
            },
        ),
        function(
            "data.file_paths",
            "Its files, in the order in which `predict` takes them.",
            |call| {
                let paths = dataset(call)?.paths;
                Ok(views::array(call.site, paths.len(), move |row| {
                    paths[row].display().to_string().into()
                }))
            },
        ),
        function("data.labels", "Their class ids.", labels),
    ]
}

fn labels(call: &Call) -> Result<Dynamic> {
    let Files {
        labels, label_mode, ..
    } = dataset(call)?;
    label_mode.ok_or_else(|| Fault::argument("this dataset was made without labels"))?;
    let all = Rc::clone(&labels);
    let view = views::vector(call.site, labels.len(), move |site, rows| {
        Ok(site
            .engine()
            .tensor_from_fn([rows.len()], DType::I32, |at| all[rows[at]].into())?)
    });
    match view {
        Some(view) => Ok(view),
        None => Ok(Dynamic::from(call.engine().tensor_from_fn(
            [labels.len()],
            DType::I32,
            |row| labels[row].into(),
        )?)),
    }
}

fn dataset(call: &Call) -> Result<Files> {
    call.get::<Batches>("data")?.files.ok_or_else(|| {
        Fault::argument(format!(
            "only a dataset from image_dataset_from_directory or text_dataset_from_directory has {}",
            call.name()
        ))
        .help("read it before map, take, skip, zip or cache")
    })
}

/// The dataset that the call asks for, or both halves of a split. `load` gives the samples of some
/// files of this `kind`.
pub(super) fn from_directory(
    call: &Call,
    kind: Kind,
    load: impl Fn(&Files, &Engine) -> Result<Data> + Copy + 'static,
) -> Result<Dynamic> {
    let folder: PathBuf = call.get("dir")?;
    let seed = call.get::<Option<i64>>("seed")?;
    let batch_size = call.get("batch_size")?;
    let shuffle = call.get("shuffle")?;
    let modes = [
        ("int", LabelMode::Int),
        ("categorical", LabelMode::Categorical),
        ("binary", LabelMode::Binary),
    ];
    let is_labelled =
        !call.get::<Dynamic>("labels")?.is_unit() && !call.get::<Dynamic>("label_mode")?.is_unit();
    let label_mode = is_labelled
        .then(|| choice(call, "label_mode", &modes))
        .transpose()?;

    let Found {
        paths,
        labels,
        class_names,
    } = find(call, kind, &folder)?;
    if label_mode == Some(LabelMode::Binary) && class_names.len() != 2 {
        return Err(call.misuse(format!(
            "label_mode \"binary\" needs two classes, but there are {}: {}",
            class_names.len(),
            names::list(&class_names, 6)
        )));
    }
    let class_names: Rc<[String]> = class_names.into();
    let part = |rows: Vec<usize>| {
        let files = Files {
            paths: rows.iter().map(|&row| paths[row].clone()).collect(),
            labels: rows
                .iter()
                .filter_map(|&row| labels.get(row).copied())
                .collect(),
            class_names: Rc::clone(&class_names),
            label_mode,
            batch_size,
        };
        let own = files.clone();
        let recipe = move |user: &User| {
            let data = load(&own, &user.engine)?.batched(batch_size, shuffle)?;
            Ok(seed
                .into_iter()
                .fold(data, |data, seed| data.shuffle_seed(seed as u64)))
        };
        let description = format!("dataset of {} {}s", files.paths.len(), kind.noun());
        Ok(Dynamic::from(Batches {
            files: Some(files),
            ..Batches::new(call, recipe)?.described_as(&description)
        }))
    };
    let mut parts = subsets(call, kind, paths.len(), shuffle)?
        .into_iter()
        .map(part)
        .collect::<Result<Array>>()?;
    Ok(if parts.len() == 1 {
        parts.remove(0)
    } else {
        parts.into()
    })
}

#[derive(Default)]
struct Found {
    paths: Vec<PathBuf>,
    labels: Vec<u32>,
    class_names: Vec<String>,
}

fn find(call: &Call, kind: Kind, folder: &Path) -> Result<Found> {
    let admit = |path: &Path| call.site.run.admit(path);
    let mut walker = Walker::new(kind, &admit);
    let labels = call.get::<Dynamic>("labels")?;
    let wanted = call.get::<Option<Vec<String>>>("class_names")?;
    let mut found = Found::default();
    if labels.is_string() {
        choice(call, "labels", &[("inferred", ())])?;
        found = by_class(call, &mut walker, folder, wanted)?;
    } else if wanted.is_some() {
        return Err(
            call.misuse("class_names names folders, so it goes only with labels: \"inferred\"")
        );
    } else {
        found.paths = walker.files(folder)?;
    }
    if let Some(first) = walker.left_out.first() {
        call.site.run.warn(&format!(
            "{} file(s) such as {} are left out: only {} are read, and links to folders are not \
             followed",
            walker.left_out.len(),
            first.display(),
            kind.formats()
        ));
    }
    if found.paths.is_empty() {
        return Err(Fault::file(format!(
            "there are no {} in {}",
            kind.formats(),
            folder.display()
        )));
    }
    if !labels.is_string() && !labels.is_unit() {
        found.labels = given_labels(call, kind.noun(), found.paths.len())?;
        found.class_names = (0..=found.labels.iter().copied().max().unwrap_or(0))
            .map(|id| id.to_string())
            .collect();
    }
    Ok(found)
}

fn by_class(
    call: &Call,
    walker: &mut Walker,
    folder: &Path,
    wanted: Option<Vec<String>>,
) -> Result<Found> {
    let listing = walker.list(folder)?;
    if listing.folders.is_empty() {
        return Err(Fault::file(format!(
            "{} has no folders to take the classes from",
            folder.display()
        ))
        .help(format!(
            "put each class's {}s in a folder of its own, or pass #{{ labels: () }}",
            walker.kind.noun()
        )));
    }
    if let Some(first) = listing.files.first() {
        call.site.run.warn(&format!(
            "{} {}(s) such as {} are in no class's folder, and are left out",
            listing.files.len(),
            walker.kind.noun(),
            first.display()
        ));
    }
    let known = || listing.folders.iter().map(|(name, _)| name.as_str());
    let folders: BTreeMap<_, _> = listing
        .folders
        .iter()
        .map(|(name, path)| (name, path))
        .collect();
    let mut seen = BTreeSet::new();
    let mut found = Found::default();
    for (id, name) in (0..).zip(wanted.unwrap_or_else(|| known().map(str::to_owned).collect())) {
        let name = composed(&name).into_owned();
        let Some(path) = folders.get(&name) else {
            return Err(Fault::file(format!(
                "{} has no folder {}",
                folder.display(),
                names::quoted(&name)
            ))
            .help(names::suggest(&name, known())));
        };
        if !seen.insert(name.clone()) {
            return Err(Fault::argument(format!(
                "{} is among the classes twice",
                names::quoted(&name)
            )));
        }
        found.paths.extend(walker.files(path)?);
        found.labels.resize(found.paths.len(), id);
        found.class_names.push(name);
    }
    Ok(found)
}

fn given_labels(call: &Call, noun: &str, count: usize) -> Result<Vec<u32>> {
    const MOST_CLASSES: f64 = 1e6;
    let labels: Tensor = call.get("labels")?;
    if labels.shape() != [count] {
        return Err(Fault::shape(format!(
            "there are {count} {noun}s, but labels has the shape {}",
            labels.shape()
        ))
        .help(format!(
            "give a class id for each {noun}, in the order of file_paths with labels: ()"
        )));
    }
    let id = |label: f64| {
        if label.fract() == 0.0 && (0.0..MOST_CLASSES).contains(&label) {
            Ok(label as u32)
        } else {
            Err(Fault::argument(format!(
                "the label {label} is not a class id from 0 up to {MOST_CLASSES}"
            )))
        }
    };
    labels.to_f64_vec()?.into_iter().map(id).collect()
}

/// The files of each dataset that is asked for. The split depends on nothing but the seed, so that
/// two calls agree.
fn subsets(call: &Call, kind: Kind, count: usize, shuffle: bool) -> Result<Vec<Vec<usize>>> {
    let seed = call.get::<Option<i64>>("seed")?;
    let fraction = call.get::<Option<f64>>("validation_split")?;
    let drawer = Engine::cpu();
    drawer.set_seed(seed.unwrap_or(0) as u64);
    let mut training: Vec<usize> = drawer
        .permutation(count)?
        .to_vec::<i32>()?
        .into_iter()
        .map(|row| row as usize)
        .collect();
    let mut parts = match (fraction, call.get::<Dynamic>("subset")?.is_unit()) {
        (None, true) => vec![training],
        (Some(fraction), false) => {
            let held_out = (fraction * count as f64) as usize;
            if !(1..count).contains(&held_out) {
                return Err(call.misuse(format!(
                    "a validation_split of {fraction} leaves no {}s on one side, as there are \
                     {count}",
                    kind.noun()
                )));
            }
            let validation = training.split_off(count - held_out);
            let wanted = choice(
                call,
                "subset",
                &[("training", 0..1), ("validation", 1..2), ("both", 0..2)],
            )?;
            vec![training, validation].drain(wanted).collect()
        }
        _ => {
            return Err(call.misuse(
                "validation_split and subset go together: subset is \"training\", \"validation\" \
                 or \"both\"",
            ));
        }
    };
    if !(shuffle && seed.is_some()) {
        for part in parts.iter_mut() {
            part.sort_unstable();
        }
    }
    Ok(parts)
}
