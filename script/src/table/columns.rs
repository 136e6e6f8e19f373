//! A table's columns, in order and by name.
//!
//! They are kept in persistent trees, which share their unchanged parts with every copy. So a script that replaces
//! each column of a wide table in turn does not pay for all the other columns each time.

use std::cell::OnceCell;
use std::ops::Deref;
use std::rc::Rc;

use rpds::RedBlackTreeMap;

use super::{Cells, Column, composed};
use crate::fault::{Fault, Result};
use crate::names;

/// Finds a column's key by its name.
#[derive(Clone, Default)]
pub(crate) struct NameIndex {
    /// Each name as it is spelled, by its folded form and its key.
    spellings: RedBlackTreeMap<(String, usize), String>,
}

impl NameIndex {
    pub fn insert(&mut self, name: &str, key: usize) {
        self.spellings.insert_mut((folded(name), key), name.to_owned());
    }

    fn remove(&mut self, name: &str, key: usize) {
        self.spellings.remove_mut(&(folded(name), key));
    }

    /// The keys and the spellings of the names that fold as `name` does.
    fn alike(&self, name: &str) -> impl Iterator<Item = (usize, &str)> {
        let name = folded(name);
        let entries = self.spellings.range((name.clone(), 0)..=(name, usize::MAX));
        entries.map(|((_, key), spelling)| (*key, spelling.as_str()))
    }

    /// The key of the name that is spelled as `wanted`, or else of the only one that is but for its case, or for a
    /// space in place of an underscore.
    pub fn find(&self, wanted: &str) -> Result<Option<usize>> {
        let wanted = composed(wanted);
        if let Some((key, _)) = self.alike(&wanted).find(|&(_, spelling)| spelling == wanted) {
            return Ok(Some(key));
        }
        let mut alike = self.alike(&wanted);
        match (alike.next(), alike.next()) {
            (Some((_, one)), Some((_, other))) => Err(Fault::argument(format!(
                "{wanted:?} could be column {} or column {}",
                names::quoted(one),
                names::quoted(other)
            ))
            .help("spell it exactly")),
            (found, _) => Ok(found.map(|(key, _)| key)),
        }
    }
}

/// The same for `Bill Length` and `bill_length`. Upper case has ß as SS, and only one sigma.
fn folded(name: &str) -> String {
    name.trim().to_uppercase().replace(' ', "_")
}

#[derive(Clone, Default)]
pub(crate) struct Columns {
    /// Keys rise from left to right, with a gap where a column was removed.
    by_key: RedBlackTreeMap<usize, Rc<Column>>,
    names: NameIndex,
    /// The same columns as a slice, made when it is first wanted.
    list: Rc<OnceCell<Vec<Rc<Column>>>>,
}

impl Columns {
    pub fn find(&self, name: &str) -> Result<Option<&Rc<Column>>> {
        Ok(self.names.find(name)?.map(|key| &self.by_key[&key]))
    }

    pub fn push(&mut self, column: Rc<Column>) {
        let key = self.by_key.last().map_or(0, |(last, _)| last + 1);
        self.names.insert(&column.name, key);
        self.insert(key, column);
    }

    /// Puts `column` in the place of the first one that has exactly its name, or else at the end.
    pub fn put(&mut self, column: Rc<Column>) {
        let existing = self.names.alike(&column.name).find(|&(_, spelling)| spelling == column.name);
        match existing {
            Some((key, _)) => self.insert(key, column),
            None => self.push(column),
        }
    }

    /// Removes `column`, however many times it was selected.
    pub fn remove(&mut self, column: &Rc<Column>) {
        let alike = self.names.alike(&column.name).map(|(key, _)| key);
        let keys: Vec<usize> = alike.filter(|key| Rc::ptr_eq(&self.by_key[key], column)).collect();
        for key in keys {
            self.names.remove(&column.name, key);
            self.by_key.remove_mut(&key);
        }
        self.list = Rc::default();
    }

    /// Columns of the same names, with the cells that `change` makes of theirs.
    pub fn map_cells(&self, change: impl Fn(&Cells) -> Cells) -> Result<Self> {
        let mut by_key = RedBlackTreeMap::new();
        for (&key, column) in &self.by_key {
            by_key.insert_mut(key, Column::new(column.name.clone(), change(&*column.cells()?)));
        }
        Ok(Self { by_key, names: self.names.clone(), list: Rc::default() })
    }

    fn insert(&mut self, key: usize, column: Rc<Column>) {
        self.by_key.insert_mut(key, column);
        self.list = Rc::default();
    }
}

impl Deref for Columns {
    type Target = [Rc<Column>];

    fn deref(&self) -> &[Rc<Column>] {
        self.list.get_or_init(|| self.by_key.values().cloned().collect())
    }
}

impl FromIterator<Rc<Column>> for Columns {
    fn from_iter<I: IntoIterator<Item = Rc<Column>>>(items: I) -> Self {
        let mut columns = Self::default();
        items.into_iter().for_each(|column| columns.push(column));
        columns
    }
}
