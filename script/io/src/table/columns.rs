//! A table's columns, in order and by name.
//!
//! They are kept in persistent trees, which share their unchanged parts with every copy. So a
//! script that replaces each column of a wide table in turn does not pay for all the other columns
//! each time.

use std::cell::OnceCell;
use std::ops::Deref;
use std::rc::Rc;

use nnscript_core::Result;
use rpds::{HashTrieMap, RedBlackTreeMap};

use super::{Cells, Column, composed};
use crate::errors;
use crate::names;

/// A lookup in the trees misses the cache about as often as scanning this many columns does.
const COLUMNS_SCANNED_PER_LOOKUP: usize = 8;

/// Finds a column's key by its name.
#[derive(Clone, Default)]
pub(crate) struct NameIndex {
    /// By the folded form of a name, the keys and the spellings that have it.
    spellings: HashTrieMap<String, Vec<(usize, String)>>,
}

impl NameIndex {
    pub fn insert(&mut self, name: &str, key: usize) {
        let entry = (key, name.to_owned());
        let name = folded(name);
        match self.spellings.get_mut(&name) {
            Some(alike) => alike.push(entry),
            None => self.spellings.insert_mut(name, vec![entry]),
        }
    }

    /// The keys and the spellings of the names that fold as `name` does.
    fn alike(&self, name: &str) -> &[(usize, String)] {
        self.spellings.get(&folded(name)).map_or(&[], Vec::as_slice)
    }

    /// The key of the name that is spelled as `wanted`, or else of the only one that is but for its
    /// case, or for a space in place of an underscore.
    pub fn find(&self, wanted: &str) -> Result<Option<usize>> {
        let wanted = composed(wanted);
        let alike = self.alike(&wanted);
        if let Some((key, _)) = alike.iter().find(|(_, spelling)| *spelling == wanted) {
            return Ok(Some(*key));
        }
        let Some((key, one)) = alike.first() else {
            return Ok(None);
        };
        match alike.iter().find(|(_, other)| other != one) {
            None => Ok(Some(*key)),
            Some((_, other)) => Err(errors::argument(format!(
                "{wanted:?} could be column {} or column {}",
                names::quoted(one),
                names::quoted(other)
            ))
            .with_help("spell it exactly")),
        }
    }
}

/// The same for `Bill Length` and `bill_length`. Upper case has ß as SS, and only one sigma.
fn folded(name: &str) -> String {
    name.trim().to_uppercase().replace(' ', "_")
}

/// The columns as a slice and as trees. Either is made from the other when it is first wanted.
#[derive(Clone, Default)]
pub struct Columns {
    list: Rc<OnceCell<Vec<Rc<Column>>>>,
    trees: Rc<OnceCell<Trees>>,
}

#[derive(Clone, Default)]
struct Trees {
    /// Keys rise from left to right, with a gap where a column was removed.
    by_key: RedBlackTreeMap<usize, Rc<Column>>,
    names: NameIndex,
}

impl Trees {
    fn push(&mut self, column: Rc<Column>) {
        let key = self.by_key.last().map_or(0, |(last, _)| last + 1);
        self.names.insert(&column.name, key);
        self.by_key.insert_mut(key, column);
    }
}

impl Columns {
    /// The column with exactly this name, or else the only one that differs just in case or in
    /// spaces for underscores.
    pub fn find(&self, name: &str) -> Result<Option<&Rc<Column>>> {
        let trees = self.trees();
        Ok(trees.names.find(name)?.map(|key| &trees.by_key[&key]))
    }

    /// Whether going through all the columns once is cheaper than looking up `count` of them in the
    /// trees.
    pub(super) fn is_worth_scanning_for(&self, count: usize) -> bool {
        let len = self
            .trees
            .get()
            .map_or_else(|| self.len(), |trees| trees.by_key.size());
        count > len / COLUMNS_SCANNED_PER_LOOKUP
    }

    /// Puts `column` in the place of the first one that has exactly its name, or else at the end.
    pub(super) fn put(&mut self, column: Rc<Column>) {
        let trees = self.trees_mut();
        match trees
            .names
            .alike(&column.name)
            .iter()
            .find(|(_, spelling)| **spelling == *column.name)
        {
            Some(&(key, _)) => trees.by_key.insert_mut(key, column),
            None => trees.push(column),
        }
    }

    /// Removes `column`, however many times it was selected.
    pub(super) fn remove(&mut self, column: &Rc<Column>) {
        let Trees { by_key, names } = self.trees_mut();
        let name = folded(&column.name);
        let Some(alike) = names.spellings.get_mut(&name) else {
            return;
        };
        alike.retain(|(key, _)| {
            let is_other = !Rc::ptr_eq(&by_key[key], column);
            if !is_other {
                by_key.remove_mut(key);
            }
            is_other
        });
        if alike.is_empty() {
            names.spellings.remove_mut(&name);
        }
    }

    /// Columns of the same names, with the cells that `change` makes of theirs.
    pub(super) fn map_cells(&self, change: impl Fn(&Cells) -> Cells) -> Result<Self> {
        self.iter()
            .map(|column| Ok(Column::new(column.name.clone(), change(&*column.cells()?))))
            .collect()
    }

    fn trees(&self) -> &Trees {
        self.trees.get_or_init(|| {
            let mut trees = Trees::default();
            for column in self.list.get().into_iter().flatten() {
                trees.push(Rc::clone(column));
            }
            trees
        })
    }

    fn trees_mut(&mut self) -> &mut Trees {
        self.trees();
        self.list = Rc::default();
        Rc::make_mut(&mut self.trees)
            .get_mut()
            .expect("they have just been made")
    }
}

impl Deref for Columns {
    type Target = [Rc<Column>];

    fn deref(&self) -> &[Rc<Column>] {
        self.list
            .get_or_init(|| self.trees().by_key.values().cloned().collect())
    }
}

impl FromIterator<Rc<Column>> for Columns {
    fn from_iter<I: IntoIterator<Item = Rc<Column>>>(columns: I) -> Self {
        Self {
            list: Rc::new(Vec::from_iter(columns).into()),
            trees: Rc::default(),
        }
    }
}
