//! A column, and the making of a tensor from columns without holding a large table's numbers twice.

use std::any::Any;
use std::cell::{OnceCell, RefCell};
use std::io::Write;
use std::ops::Range;
use std::rc::Rc;

use nnscript_core::{DType, Engine, Result, Tensor};

use super::cells::{BLOCK, Cells, Numbers};
use crate::errors;

/// About how many cells are turned from columns into rows at a time.
const TILE_CELLS: usize = 1 << 16;

/// A name and its cells.
pub struct Column {
    /// The name, with its accents composed.
    pub name: Rc<str>,
    /// What [`Column::shared_name`] has made of the name.
    shared_name: OnceCell<Box<dyn Any>>,
    home: RefCell<Home>,
}

/// Where the values are. They are the same wherever that is.
enum Home {
    Own(Rc<Cells>),
    /// They moved into this column of a tensor.
    Tensor(Rc<Tensor>, usize),
    /// They are on their way there. They stay so only if the device fails meanwhile.
    Moving,
}

impl Column {
    pub(crate) fn new(name: impl Into<Rc<str>>, cells: Cells) -> Rc<Self> {
        Rc::new(Self {
            name: name.into(),
            shared_name: OnceCell::new(),
            home: RefCell::new(Home::Own(Rc::new(cells))),
        })
    }

    /// The name in the caller's own reference-counted string type. It is converted once and then
    /// cloned, so listing the names of a wide table again allocates no strings.
    pub fn shared_name<S: for<'a> From<&'a str> + Clone + 'static>(&self) -> S {
        let convert = || S::from(&self.name);
        let cached = self.shared_name.get_or_init(|| Box::new(convert()));
        cached.downcast_ref().cloned().unwrap_or_else(convert)
    }

    /// The values, which are copied back if they had moved into a tensor.
    pub fn cells(&self) -> Result<Rc<Cells>> {
        let cells = match &*self.home.borrow() {
            Home::Own(cells) => return Ok(Rc::clone(cells)),
            Home::Tensor(tensor, index) => {
                let values = tensor.index(1, *index as isize)?.to_vec::<f32>()?;
                Rc::new(Cells::Numbers(Numbers::Rounded(
                    values.chunks(BLOCK).map(Vec::from).collect(),
                )))
            }
            Home::Moving => {
                return Err(errors::argument(format!(
                    "column {:?} was lost when the device failed",
                    self.name
                )));
            }
        };
        self.home.replace(Home::Own(Rc::clone(&cells)));
        Ok(cells)
    }
}

/// The tensor that has just these columns already, if there is one.
pub(super) fn common_tensor(columns: &[Rc<Column>]) -> Option<Tensor> {
    let place = |column: &Column| match &*column.home.borrow() {
        Home::Tensor(tensor, index) => Some((Rc::clone(tensor), *index)),
        _ => None,
    };
    let (first, _) = place(columns.first()?)?;
    let is_in_place = |(at, column): (usize, &Rc<Column>)| {
        place(column).is_some_and(|(tensor, index)| Rc::ptr_eq(&tensor, &first) && index == at)
    };
    (first.shape()[1] == columns.len() && columns.iter().enumerate().all(is_in_place))
        .then(|| Tensor::clone(&first))
}

/// `float32` of shape `[rows, columns]`, from columns of numbers. Rounded ones move into it block
/// by block.
pub(super) fn matrix(engine: &Engine, columns: &[Rc<Column>], rows: usize) -> Result<Tensor> {
    let mut sources = columns
        .iter()
        .map(|column| column.cells())
        .collect::<Result<Vec<_>>>()?;
    // A power of two, so that a tile lies within a block.
    let tile_rows = (TILE_CELLS / columns.len().max(1))
        .next_power_of_two()
        .min(BLOCK);
    let mut tile = Vec::new();
    let mut taken = 0;
    let mut next_row = 0usize;
    let tensor = engine.tensor_from_chunks([rows, columns.len()], DType::F32, |mut chunk| {
        while !chunk.is_empty() {
            if taken == tile.as_flattened().len() {
                let tile_range = next_row..rows.min(next_row + tile_rows);
                taken = 0;
                next_row = tile_range.end;
                fill_tile(&mut tile, &sources, tile_range);
                if next_row.is_multiple_of(BLOCK) {
                    for (column, cells) in columns.iter().zip(&mut sources) {
                        let_go(column, cells, next_row / BLOCK - 1);
                    }
                }
            }
            taken += chunk
                .write(&tile.as_flattened()[taken..])
                .unwrap_or_default();
        }
        Ok(())
    })?;
    let shared = Rc::new(tensor.clone());
    for (index, (column, cells)) in columns.iter().zip(sources).enumerate() {
        if let Cells::Numbers(Numbers::Rounded(_)) = *cells {
            column.home.replace(Home::Tensor(Rc::clone(&shared), index));
        }
    }
    Ok(tensor)
}

/// Lays out `rows` one after another. Going down each column in turn keeps a wide table within the
/// cache.
fn fill_tile(tile: &mut Vec<[u8; 4]>, sources: &[Rc<Cells>], rows: Range<usize>) {
    tile.resize(rows.len() * sources.len(), [0; 4]);
    for (index, cells) in sources.iter().enumerate() {
        let places = tile
            .chunks_exact_mut(sources.len())
            .map(|row| &mut row[index]);
        match &**cells {
            Cells::Numbers(Numbers::Rounded(blocks)) => {
                for (place, value) in places.zip(&blocks[rows.start / BLOCK][rows.start % BLOCK..])
                {
                    *place = value.to_le_bytes();
                }
            }
            Cells::Numbers(Numbers::Exact(values)) => {
                for (place, &value) in places.zip(&values[rows.start..]) {
                    *place = (value as f32).to_le_bytes();
                }
            }
            Cells::Numbers(integers @ Numbers::Integers(_)) => {
                for (place, row) in places.zip(rows.clone()) {
                    *place = (integers.get(row) as f32).to_le_bytes();
                }
            }
            Cells::Text(_) => unreachable!("the table has checked that every column is numbers"),
        }
    }
}

fn let_go(column: &Column, cells: &mut Rc<Cells>, block: usize) {
    if let Cells::Numbers(Numbers::Rounded(_)) = **cells {
        column.home.replace(Home::Moving);
    }
    if let Some(Cells::Numbers(Numbers::Rounded(blocks))) = Rc::get_mut(cells) {
        blocks[block] = Vec::new();
    }
}
