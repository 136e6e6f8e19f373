//! Keras's `image_dataset_from_directory`: a folder of images for each class, decoded as they are
//! needed.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nnscript_core::train::{Batch, Data};
use nnscript_core::{DType, Engine, Tensor};
use nnscript_io::formats::image::folder::Walker;
use nnscript_io::formats::image::{self, Filter, Resize};
use nnscript_io::names;
use nnscript_io::table::composed;
use nnscript_nn::binding::{Order, data_from_loader};
use rhai::{Array, Dynamic};

use super::Batches;
use super::prefetch::Ahead;
use crate::bindings::calls::call::Call;
use crate::bindings::calls::registry::{Function, function};
use crate::bindings::data::files::room;
use crate::bindings::data::images::{channels, choice, resize};
use crate::fault::{Fault, Result};
use crate::rhai_workarounds::views;

const USUAL_SIDE: usize = 256;
/// The batches that are decoded ahead are at most this many, and beyond the first take at most this
/// much.
const MOST_BATCHES_AHEAD: usize = 16;
const MOST_BYTES_AHEAD: usize = 256_000_000;

#[derive(Clone, Copy, PartialEq)]
enum LabelMode {
    Int,
    Categorical,
    Binary,
}

#[derive(Clone)]
pub(in crate::bindings) struct ImageDataset {
    pub paths: Arc<[PathBuf]>,
    /// One for each path, unless there is no `label_mode`.
    labels: Rc<[u32]>,
    label_mode: Option<LabelMode>,
    class_names: Rc<[String]>,
    channels: usize,
    resize: Resize,
    batch_size: usize,
    shuffle: bool,
}

pub(super) fn functions() -> [Function; 4] {
    [
        function(
            "image_dataset_from_directory(dir, #{ labels: \"inferred\", label_mode: \"int\", \
             class_names, color_mode: \"rgb\", batch_size: 32, image_size, shuffle: true, seed, \
             validation_split, subset, interpolation: \"bilinear\", crop_to_aspect_ratio: false })",
            "The PNG and JPEG files in a folder for each class, as `float32` from 0 to 255, by \
             default 256 by 256. They are decoded ahead of the step.",
            from_directory,
        ),
        function(
            "data.class_names",
            "An image dataset's classes, in the order of their ids.",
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
    let ImageDataset {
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

fn dataset(call: &Call) -> Result<ImageDataset> {
    match call.get::<Dynamic>("data")?.try_cast() {
        Some(Batches::Images(images)) => Ok(images),
        _ => Err(Fault::argument(format!(
            "only a dataset from image_dataset_from_directory has {}",
            call.name()
        ))),
    }
}

fn from_directory(call: &Call) -> Result<Dynamic> {
    let folder: PathBuf = call.get("dir")?;
    let resize = resize(
        call,
        "image_size",
        [USUAL_SIDE; 2],
        "crop_to_aspect_ratio",
        Filter::Bilinear,
    )?;
    let channels = channels(call)?;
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
    } = find(call, &folder)?;
    if label_mode == Some(LabelMode::Binary) && class_names.len() != 2 {
        return Err(call.misuse(format!(
            "label_mode \"binary\" needs two classes, but there are {}: {}",
            class_names.len(),
            names::list(&class_names, 6)
        )));
    }
    let class_names: Rc<[String]> = class_names.into();
    let part = |rows: Vec<usize>| {
        let images = ImageDataset {
            paths: rows.iter().map(|&row| paths[row].clone()).collect(),
            labels: rows
                .iter()
                .filter_map(|&row| labels.get(row).copied())
                .collect(),
            class_names: Rc::clone(&class_names),
            label_mode,
            channels,
            resize,
            batch_size,
            shuffle,
        };
        // What is wrong with the options shows now, not in `fit`.
        images.data(call.engine())?;
        Ok(Dynamic::from(Batches::Images(images)))
    };
    let mut parts = subsets(call, paths.len(), shuffle)?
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

fn find(call: &Call, folder: &Path) -> Result<Found> {
    let admit = |path: &Path| call.site.run.admit(path);
    let mut walker = Walker::new(&admit);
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
        found.paths = walker.images(folder)?;
    }
    if let Some(first) = walker.left_out.first() {
        call.site.run.warn(&format!(
            "{} file(s) such as {} are left out: only PNG and JPEG are read, and links to folders \
             are not followed",
            walker.left_out.len(),
            first.display()
        ));
    }
    if found.paths.is_empty() {
        return Err(Fault::file(format!(
            "there are no PNG or JPEG images in {}",
            folder.display()
        )));
    }
    if !labels.is_string() && !labels.is_unit() {
        found.labels = given_labels(call, found.paths.len())?;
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
        .help("put each class's images in a folder of its own, or pass #{ labels: () }"));
    }
    if let Some(first) = listing.images.first() {
        call.site.run.warn(&format!(
            "{} image(s) such as {} are in no class's folder, and are left out",
            listing.images.len(),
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
        found.paths.extend(walker.images(path)?);
        found.labels.resize(found.paths.len(), id);
        found.class_names.push(name);
    }
    Ok(found)
}

fn given_labels(call: &Call, count: usize) -> Result<Vec<u32>> {
    const MOST_CLASSES: f64 = 1e6;
    let labels: Tensor = call.get("labels")?;
    if labels.shape() != [count] {
        return Err(Fault::shape(format!(
            "there are {count} images, but labels has the shape {}",
            labels.shape()
        ))
        .help("give a class id for each image, in the order of file_paths with labels: ()"));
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
fn subsets(call: &Call, count: usize, shuffle: bool) -> Result<Vec<Vec<usize>>> {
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
                    "a validation_split of {fraction} leaves no images on one side, as there are \
                     {count}"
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

impl ImageDataset {
    /// The data for one call. Its threads and its buffer end with it.
    pub fn data(&self, engine: &Engine) -> Result<Data> {
        let room = room(engine);
        let paths = Arc::clone(&self.paths);
        let resize = self.resize;
        let channels = self.channels;
        let samples = self.paths.len();
        let image_bytes =
            (resize.height * resize.width).saturating_mul(channels * size_of::<f32>());
        let decode = move |order: Order, positions: Range<usize>, is_unwanted: &AtomicBool| {
            let mut bytes = image::zeroed(image_bytes.saturating_mul(positions.len()), room)?;
            for (position, bytes) in positions
                .zip(bytes.chunks_exact_mut(image_bytes))
                .take_while(|_| !is_unwanted.load(Relaxed))
            {
                let image = image::read(&paths[order.sample(position)], channels, room)?;
                let mut places = bytes.as_chunks_mut().0.iter_mut();
                resize.apply(&image, |value| {
                    places
                        .next()
                        .into_iter()
                        .for_each(|place| *place = value.to_le_bytes())
                });
            }
            Ok::<_, nnscript_core::Error>(bytes)
        };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let affordable = room.unwrap_or(usize::MAX).min(MOST_BYTES_AHEAD)
            / image_bytes.saturating_mul(self.batch_size.clamp(1, samples));
        let ahead = RefCell::new(Ahead::new(
            samples,
            cores.min(affordable).clamp(1, MOST_BATCHES_AHEAD),
            decode,
        ));
        let this = self.clone();
        let owner = engine.clone();
        let load = move |order: Order, positions: Range<usize>| {
            let rows: Vec<usize> = positions
                .clone()
                .map(|position| order.sample(position))
                .collect();
            this.batch(&owner, &rows, &ahead.borrow_mut().take(order, positions)?)
        };
        Ok(
            data_from_loader(self.batch(engine, &[], &[])?, samples, load)?
                .batched(self.batch_size, self.shuffle)?,
        )
    }

    fn batch(
        &self,
        engine: &Engine,
        rows: &[usize],
        pixels: &[u8],
    ) -> nnscript_core::Result<Batch> {
        let x = engine.tensor_from_bytes(
            [
                rows.len(),
                self.resize.height,
                self.resize.width,
                self.channels,
            ],
            DType::F32,
            pixels,
        )?;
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
