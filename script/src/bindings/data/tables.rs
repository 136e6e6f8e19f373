//! Tables: picking rows and columns, mending gaps, and turning them into tensors.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::rc::Rc;

use nnscript_core::{DType, Tensor};
use nnscript_io::names;
use nnscript_io::table::{Cells, Columns, Numbers, Table, composed, dates, number_text};
use rhai::{Array, Dynamic, ImmutableString, Map};

use crate::bindings::calls::call::{Call, Site};
use crate::bindings::calls::convert::{OneOrMore, from_script, map, size};
use crate::bindings::calls::natives::Natives;
use crate::bindings::calls::registry::{Function, function};
use crate::bindings::calls::types::describe;
use crate::bindings::tensors::index;
use crate::fault::{Fault, Result};
use crate::rhai_workarounds::views::{self, Selection};

from_script!(Table: "a table");

pub(crate) fn functions() -> Vec<Function> {
    vec![
        function(
            "Table(#{ name: values, .. })",
            "From tensors or arrays of one length, with the columns in alphabetical order. \
             `table[\"name\"]` is a column, and `table[rows]` a table of those rows.",
            make,
        )
        .raw(),
        function("table.columns", "The columns' names.", |call| {
            let columns = table(call)?.columns;
            Ok(views::array(call.site, columns.len(), move |index| {
                columns[index].shared_name::<ImmutableString>().into()
            }))
        }),
        function("table.len()", "The number of rows.", |call| {
            Ok(size(table(call)?.rows.len()))
        }),
        function(
            "table.select(names)",
            "Only these columns, in this order.",
            |call| Ok(table(call)?.select(&call.get::<OneOrMore<ImmutableString>>("names")?.0)?),
        ),
        function("table.drop(names)", "Without these columns.", |call| {
            Ok(table(call)?.without(&call.get::<OneOrMore<ImmutableString>>("names")?.0)?)
        }),
        function(
            "table.with_column(name, values)",
            "With a column added or replaced.",
            |call| {
                let name: String = call.get("name")?;
                Ok(table(call)?.with(
                    &name,
                    make_column(call.site, name.clone(), &call.get("values")?)?,
                )?)
            },
        ),
        function(
            "table.drop_missing(names = ())",
            "Without the rows that lack a value in these columns, or in any.",
            drop_missing,
        ),
        function(
            "table.fill_missing(name, value)",
            "With `value` wherever the column lacks one.",
            fill_missing,
        ),
        function(
            "table.encode(name, #{ classes, unknown })",
            "`#{ ids, classes }`, with the classes sorted. Given `classes`, a value that is not \
             among them is an error, unless `unknown` is its id.",
            encode,
        ),
        function(
            "table.parse_dates(name, #{ format, day_first, origin: \"1970-01-01\" })",
            "With the column's dates and times as days since `origin`. `format`, as for \
             `strftime`, is for unusual spellings, and `day_first` for such as 01/02/2024.",
            parse_dates,
        ),
        function(
            "table.to_array(name)",
            "A column as an array with every digit kept, and `()` for what is missing. An integer of more \
             than 63 bits is a string.",
            |call| {
                let cells = table(call)?.sound_column(&call.get::<String>("name")?)?.1;
                Ok(views::array(call.site, cells.len(), move |row| {
                    value_at(&cells, row)
                }))
            },
        ),
        function(
            "table.to_tensor()",
            "`float32` of shape `[rows, columns]`.",
            |call| Ok(table(call)?.to_tensor(call.engine(), |warning| call.site.run.warn(warning))?),
        ),
    ]
}

pub(crate) fn install_indexer(natives: &mut Natives) {
    natives.add(
        "index$get$",
        &[TypeId::of::<Table>(), TypeId::of::<Dynamic>()],
        |site, arguments| {
            let table: Table = site.convert(&arguments[0], "table")?;
            if let Ok(name) = arguments[1].as_immutable_string_ref() {
                return read_column(site, &table, &name);
            }
            if arguments[1].is_array() {
                return Err(Fault::argument("a table cannot be indexed with an array")
                    .help("use table.select([..]) for columns, and table[tensor([..])] for rows"));
            }
            Ok(Dynamic::from(table.take(&picked_rows(
                site,
                &table,
                &arguments[1],
            )?)?))
        },
    );
}

fn picked_rows(site: Site, table: &Table, index: &Dynamic) -> Result<Vec<usize>> {
    if let Some(selection) = Selection::of(index, table.rows.len()) {
        return Ok(selection.positions);
    }
    let all = site
        .engine()
        .arange(0.0, table.rows.len() as f64, 1.0, DType::I32)?;
    let rows = index::get(site, &all, index)?.to_vec::<i32>()?;
    Ok(rows.into_iter().map(|row| row as usize).collect())
}

fn table(call: &Call) -> Result<Table> {
    call.get("table")
}

fn make(call: &Call) -> Result<Table> {
    let mut blank = None;
    let mut columns = Vec::new();
    for (name, values) in call.named.iter().filter(|_| call.positional.is_empty()) {
        let cells = make_column(call.site, name.to_string(), values)?;
        let blank = blank.get_or_insert_with(|| Table::blank(cells.len()));
        columns.push(blank.new_column(name, cells)?);
    }
    let blank = blank.ok_or_else(|| call.misuse("Table takes a map with at least one column"))?;
    Ok(Table {
        columns: Columns::from_iter(columns),
        ..blank
    })
}

/// From a tensor with one number a row, or from an array of numbers or of strings in which `()` is
/// missing.
pub(crate) fn make_column(site: Site, name: String, values: &Dynamic) -> Result<Cells> {
    let what = format!("each value of {name:?}");
    Ok(match values.as_array_ref() {
        Ok(items) if items.iter().any(Dynamic::is_string) => {
            let text = |item| {
                Ok(site
                    .convert::<Option<String>>(item, &what)?
                    .unwrap_or_default())
            };
            Cells::Text(items.iter().map(text).collect::<Result<_>>()?)
        }
        Ok(items) if items.iter().all(|item| item.is_int() || item.is_unit()) => {
            let integers = items.iter().map(|item| item.as_int().ok().map(i128::from));
            Cells::Numbers(Numbers::of_integers(integers.collect()))
        }
        Ok(items) => {
            let number = |item: &Dynamic| match item.as_bool() {
                Ok(flag) => Ok(flag.into()),
                Err(_) => Ok(site
                    .convert::<Option<f64>>(item, &what)?
                    .unwrap_or(f64::NAN)),
            };
            Cells::Numbers(Numbers::Exact(
                items.iter().map(number).collect::<Result<_>>()?,
            ))
        }
        Err(_) => {
            let tensor: Tensor = site.convert(values, format_args!("{name:?}"))?;
            let ([_] | [_, 1]) = *tensor.shape() else {
                return Err(Fault::shape(format!(
                    "{name:?} must have one value for each row, not the shape {}",
                    tensor.shape()
                )));
            };
            Cells::Numbers(Numbers::Exact(tensor.to_f64_vec()?))
        }
    })
}

fn value_at(cells: &Cells, row: usize) -> Dynamic {
    match cells {
        _ if cells.is_missing(row) => Dynamic::UNIT,
        Cells::Numbers(Numbers::Integers(values)) => integer_value(values[row].unwrap_or_default()),
        Cells::Numbers(numbers) => number_value(numbers.get(row)),
        Cells::Text(_) => cells.text(row).unwrap_or_default().into(),
    }
}

fn integer_value(integer: i128) -> Dynamic {
    i64::try_from(integer).map_or_else(|_| integer.to_string().into(), Dynamic::from_int)
}

fn number_value(number: f64) -> Dynamic {
    if number as i64 as f64 == number {
        Dynamic::from_int(number as i64)
    } else {
        number.into()
    }
}

/// A tensor of numbers, or an array of strings with `()` for the missing.
fn read_column(site: Site, table: &Table, name: &str) -> Result<Dynamic> {
    let (column, cells) = table.sound_column(name)?;
    let len = cells.len();
    if let Cells::Text(_) = *cells {
        return Ok(views::array(site, len, move |row| value_at(&cells, row)));
    }
    let whole = Table {
        columns: Columns::from_iter([Rc::clone(column)]),
        ..table.clone()
    };
    let view = views::vector(site, len, move |site, rows| {
        let part = whole.take(rows)?;
        Ok(part.vector(site.engine(), &part.columns[0], |warning| {
            site.run.warn(warning)
        })?)
    });
    match view {
        Some(view) => Ok(view),
        None => Ok(Dynamic::from(table.vector(
            site.engine(),
            column,
            |warning| site.run.warn(warning),
        )?)),
    }
}

fn parse_dates(call: &Call) -> Result<Table> {
    let table = table(call)?;
    let name = call.get::<String>("name")?;
    let options = dates::Options {
        format: call.get("format")?,
        day_first: call.get("day_first")?,
        origin: call.get("origin")?,
    };
    if options.format.is_some() && options.day_first.is_some() {
        return Err(call.misuse("a format has its own order, so day_first must be left out"));
    }
    Ok(table.with(
        &name,
        Cells::Numbers(dates::parse(&table, table.column(&name)?, &options)?),
    )?)
}

fn drop_missing(call: &Call) -> Result<Table> {
    let table = table(call)?;
    let judged = match call.get::<Option<OneOrMore<ImmutableString>>>("names")? {
        Some(names) => table.select(&names.0)?.columns,
        None => table.columns.clone(),
    };
    let mut whole: Vec<usize> = (0..table.rows.len()).collect();
    for column in judged.iter() {
        let cells = column.cells()?;
        whole.retain(|&row| !cells.is_missing(row));
    }
    if whole.len() == table.rows.len() {
        Ok(table)
    } else {
        Ok(table.take(&whole)?)
    }
}

fn fill_missing(call: &Call) -> Result<Table> {
    let table = table(call)?;
    let name = call.get::<String>("name")?;
    let column = table.sound_column(&name)?.1;
    let rows = 0..table.rows.len();
    // A column with no values at all was taken for numbers, but may as well be text.
    let is_blank = rows.clone().all(|row| column.is_missing(row));
    let cells = match &*column {
        Cells::Numbers(Numbers::Integers(values)) => {
            let filler = call.get::<i64>("value")?.into();
            Cells::Numbers(Numbers::Integers(
                values.iter().map(|value| value.or(Some(filler))).collect(),
            ))
        }
        Cells::Numbers(values) if !(is_blank && call.get::<Dynamic>("value")?.is_string()) => {
            let filler = call
                .get::<f64>("value")
                .or_else(|_| Ok::<_, Fault>(call.get::<Tensor>("value")?.item()?))?;
            if filler.is_nan() {
                return Err(Fault::argument(format!(
                    "filling column {name:?} with NaN would leave it as it is"
                ))
                .help(format!(
                    "a mean over missing values is NaN: take it from drop_missing({name:?})"
                )));
            }
            Cells::Numbers(
                values.like(
                    values
                        .iter()
                        .map(|value| if value.is_nan() { filler } else { value }),
                ),
            )
        }
        _ => {
            let filler: String = call.get("value")?;
            Cells::Text(
                rows.map(|row| column.text(row).unwrap_or_else(|| filler.clone()))
                    .collect(),
            )
        }
    };
    Ok(table.with(&name, cells)?)
}

fn encode(call: &Call) -> Result<Map> {
    let table = table(call)?;
    let name = call.get::<String>("name")?;
    let (column, cells) = table.sound_column(&name)?;
    let unknown = call.get::<Option<i32>>("unknown")?;
    let given = call.get::<Option<Array>>("classes")?;
    if let (None, Cells::Text(text)) = (&given, &*cells)
        && let Some((first, second, row)) = text.near_twins()
    {
        let [first, second] = [first, second].map(names::quoted);
        call.site.run.warn(&format!(
            "{}: {second} is a class of its own, apart from {first}",
            table.place(row, column)
        ));
    }
    let classes = given.unwrap_or_else(|| classes_of(&cells));
    // Classes are matched as text, since a new file's few rows of "007" and "12" look like numbers.
    let mut ids = BTreeMap::new();
    for (id, class) in (0..).zip(&classes) {
        let text = match call.site.convert::<f64>(class, "a class") {
            Ok(_) if class.is_int() => class.to_string(),
            Ok(number) => number_text(number),
            Err(_) => composed(
                &call
                    .site
                    .convert::<String>(class, "a class that is not a number")?,
            )
            .into_owned(),
        };
        if ids.insert(text, id).is_some() {
            return Err(Fault::argument(format!(
                "{} is among the classes twice",
                describe(class)
            )));
        }
    }
    let id = |row| {
        let text = cells.text(row);
        text.as_ref()
            .and_then(|text| ids.get(text).copied())
            .or(unknown)
            .ok_or_else(|| {
                let place = table.place(row, column);
                let Some(text) = text else {
                    return Fault::argument(format!("{place}: the value is missing"))
                        .help("use drop_missing or fill_missing first");
                };
                let choices = names::suggest(&text, ids.keys().map(String::as_str));
                Fault::argument(format!(
                    "{place}: {} is not among the classes\n{choices}",
                    names::quoted(&text)
                ))
                .help("pass #{ unknown: id } to give such values an id")
            })
    };
    let ids = (0..table.rows.len())
        .map(id)
        .collect::<Result<Vec<i32>>>()?;
    Ok(map([
        (
            "ids",
            Dynamic::from(call.engine().tensor([ids.len()], &ids)?),
        ),
        ("classes", classes.into()),
    ]))
}

/// The different values in a column, sorted.
fn classes_of(cells: &Cells) -> Array {
    match cells {
        Cells::Text(text) => {
            let different: std::collections::BTreeSet<&str> =
                text.used().map(|(.., word)| word).collect();
            different.into_iter().map(Into::into).collect()
        }
        Cells::Numbers(Numbers::Integers(values)) => {
            let different = std::collections::BTreeSet::from_iter(values.iter().flatten().copied());
            different.into_iter().map(integer_value).collect()
        }
        Cells::Numbers(values) => {
            let mut numbers: Vec<f64> = values.iter().filter(|number| !number.is_nan()).collect();
            numbers.sort_by(f64::total_cmp);
            numbers.dedup();
            numbers.into_iter().map(number_value).collect()
        }
    }
}
