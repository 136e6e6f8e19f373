//! Seeded fuzzing of every reader: good files are damaged at random, and each must then be read or
//! refused, with no panic and under a memory limit. `FUZZ_ROUNDS` makes it go on for longer.

use std::io::{Cursor, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use nnscript_core::{DType, Engine, ErrorKind, Result};

use super::input::{Input, Length};
use super::{cifar, csv, idx, image, json, npy, parquet, safetensors};
use crate::table::{Cells, Table, dates};

const MEMORY_LIMIT: usize = 20_000_000;

/// Pieces that mean something to one of the readers.
const TOKENS: [&[u8]; 40] = [
    b"\"",
    b"\"\"",
    b" \"",
    b",",
    b";",
    b"\t",
    b"\n",
    b"\r",
    b"\r\n",
    b" ",
    b".",
    b"-",
    b"0",
    b"1,234",
    b"1.234",
    b"1e38",
    b"NA",
    b"true",
    b"Total",
    b"\xef\xbb\xbf",
    b"\xff\xfe",
    b"\xc2\xa0",
    b"\xe2\x88\x92",
    b"\xe9",
    b"\0",
    b"sep=;\n",
    b"/",
    b":",
    b"+",
    b"%",
    b"(",
    b")",
    b"[",
    b"'",
    b"True",
    b">",
    b"4294967296",
    b"18446744073709551615",
    b"\xff\xff\xff\xff",
    b"\x7f\xff\xff\xff",
];

pub(super) struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (((self.0 >> 32) * bound as u64) >> 32) as usize
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    fn damage(&mut self, good: &[u8]) -> Vec<u8> {
        let mut bytes = good.to_vec();
        for _ in 0..=self.below(4) {
            let start = self.below(bytes.len() + 1);
            let end = (start + self.below(12)).min(bytes.len());
            let token = self.pick(&TOKENS);
            let (range, new) = match self.below(16) {
                0 => (start..bytes.len(), Vec::new()),
                1 | 2 => (start..end, Vec::new()),
                3 => (start..start, bytes[start..end].repeat(self.below(40))),
                4..=7 => (start..start, token.to_vec()),
                8..=11 => (
                    start..(start + token.len()).min(bytes.len()),
                    token.to_vec(),
                ),
                _ => (
                    start..(start + 1).min(bytes.len()),
                    vec![bytes.get(start).unwrap_or(&0) ^ (1 << self.below(8))],
                ),
            };
            bytes.splice(range, new);
        }
        bytes
    }
}

fn rounds() -> usize {
    std::env::var("FUZZ_ROUNDS").map_or(400, |rounds| rounds.parse().unwrap())
}

/// `read` must accept each of the `good` files, and refuse some of the damaged ones.
fn fuzz(good: &[Vec<u8>], read: impl Fn(&[u8], &Engine) -> Result<()>) {
    let engine = Engine::cpu();
    let mut dice = Dice(good.len() as u64);
    let mut refused = 0;
    engine.set_memory_limit(Some(MEMORY_LIMIT));
    for bytes in good.iter() {
        read(bytes, &engine).unwrap();
    }
    for round in 0..rounds() {
        let bytes = dice.damage(&good[round % good.len()]);
        match catch_unwind(AssertUnwindSafe(|| read(&bytes, &engine))) {
            Ok(Ok(())) => {}
            Ok(Err(error))
                if [ErrorKind::File, ErrorKind::Argument, ErrorKind::OutOfMemory]
                    .contains(&error.kind()) =>
            {
                refused += 1
            }
            other => panic!("{other:?} for b\"{}\"", bytes.escape_ascii()),
        }
        assert_eq!(engine.memory().tensors, 0);
    }
    assert!(refused > 0);
}

/// [`fuzz`] for a reader that takes a path.
fn fuzz_file(name: &str, good: &[Vec<u8>], read: impl Fn(&Path, &Engine) -> Result<()>) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    fuzz(good, |bytes, engine| {
        std::fs::write(&path, bytes).unwrap();
        read(&path, engine)
    });
}

fn written(name: &str, write: impl FnOnce(&Path) -> Result<()>) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    write(&folder.path().join(name)).unwrap();
    std::fs::read(folder.path().join(name)).unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn input(bytes: &[u8]) -> Result<Input> {
    Input::new(Cursor::new(bytes.to_vec()), Some(bytes.len() as u64))
}

const WATCH: csv::Watch = csv::Watch {
    room: Some(MEMORY_LIMIT),
    is_cancelled: &|| false,
    warn: &|_| {},
};

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(
        Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../../tests/fixtures")
            .join(name),
    )
    .unwrap()
}

fn table(bytes: &[u8], options: &csv::Options) -> Result<Table> {
    csv::read_from(Path::new("t.csv"), true, || input(bytes), options, &WATCH)
}

fn texts(table: &Table) -> Vec<(String, Vec<Option<String>>)> {
    let cells = |cells: &Cells| (0..table.rows.len()).map(|row| cells.text(row)).collect();
    table
        .columns
        .iter()
        .map(|column| (column.name.to_string(), cells(&column.cells().unwrap())))
        .collect()
}

#[test]
fn damaged_csv() {
    let good = [
        "a,b,c\n1,2.5,x\n-3,NA,\"y, \"\"z\"\"\"\n4e2, 5 ,\"two\nlines\"\n"
            .as_bytes()
            .to_vec(),
        "\u{feff}Title;;\r\n\r\nn;price;day\r\n1;1.234,5;31.01.2024\r\n2;−0,25;01.02.2024\r\n\
         Total;1;\r\n"
            .into(),
        b"5.1\t3.5\ttrue\tZ\xfcrich\r4.9\t3\tFALSE\tK\xf6ln\r".to_vec(),
        "\u{feff},x\n0, \"1\"\n1,2\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect(),
        gzip(b"a\n1\n2\n"),
        b"# a b c\n 1.5   10 \t\"x y\"\n12.5  ? \t\"z\"\n3 4 w\n".to_vec(),
        b"a\tb\n$1\t\"x\n-$2\t\"y\" z\n($3)\t\"p\nq\"\n".to_vec(),
        b"a,b\n0,12345678901234567890,inf\n1,NA,\"1,23,456\"\n".to_vec(),
    ];
    fuzz(&good, |bytes, engine| {
        let mut options = csv::Options::default();
        match bytes.len() % 7 {
            0 => options.header = Some(false),
            1 => options.skip_rows = vec![9],
            _ => {}
        }
        let table = table(bytes, &options)?;
        assert!(
            texts(&table)
                .iter()
                .all(|(name, cells)| !name.is_empty() && !cells.is_empty())
        );
        assert!(
            table
                .columns
                .iter()
                .all(|column| column.cells().unwrap().len() == table.rows.len())
        );
        let _ = table.to_tensor(engine, |_| {});
        Ok(())
    });
}

/// The other way round: a random table, saved in a random manner, must come back as it was.
#[test]
fn any_table_saved_in_any_manner_is_read_back() {
    const WORDS: [&str; 9] = [
        "x",
        "Zürich",
        "a, b",
        "a;b",
        "say \"hi\"",
        "two\nlines",
        "5\" disk",
        "a\tb",
        "O'Neil",
    ];
    const NUMBERS: [&str; 7] = ["0", "-7", "0.5", "12.25", "-1234.5", "1000000", "0.001"];
    let mut dice = Dice(1);
    for _ in 0..rounds() {
        let rows = 1 + dice.below(6);
        let width = 2 + dice.below(4);
        let is_text: Vec<bool> = (0..width)
            .map(|column| column > 0 && dice.below(2) == 0)
            .collect();
        let mut cell = |column: usize| {
            (column == 0 || dice.below(6) > 0).then(|| {
                dice.pick(if is_text[column] {
                    &WORDS[..]
                } else {
                    &NUMBERS
                })
                .to_owned()
            })
        };
        let expected: Vec<(String, Vec<_>)> = (0..width)
            .map(|column| {
                (
                    format!("c{column}"),
                    (0..rows).map(|_| cell(column)).collect(),
                )
            })
            .collect();

        let delimiter = dice.pick(&[",", ";", "\t"]);
        let end = dice.pick(&["\n", "\r\n"]);
        let mark = dice.pick(&[".", if delimiter == "," { "." } else { "," }]);
        let quotes_all = dice.below(3) == 0;
        let space = dice.pick(&["", "", " "]);
        let quoted = |text: &str| {
            if quotes_all || text.contains([delimiter.chars().next().unwrap(), '"', '\n']) {
                format!("\"{}\"", text.replace('"', "\"\""))
            } else {
                text.to_owned()
            }
        };
        let mut lines = dice.pick(&[
            vec![],
            vec!["Results".to_owned(), String::new()],
            vec![format!("Results{}", delimiter.repeat(width - 1))],
        ]);
        lines.push(
            expected
                .iter()
                .map(|(name, _)| quoted(name))
                .collect::<Vec<_>>()
                .join(&format!("{delimiter}{space}")),
        );
        // A padded title that names the only column with values is as good a header as any.
        if expected[1..]
            .iter()
            .all(|(_, cells)| cells.iter().all(Option::is_none))
        {
            lines.drain(..lines.len() - 1);
        }
        for row in 0..rows {
            let spelled = (0..width).map(|column| match &expected[column].1[row] {
                None => dice.pick(&["", "NA", "#N/A"]).to_owned(),
                Some(text) if is_text[column] => quoted(text),
                Some(number) => quoted(&number.replace('.', mark)),
            });
            lines.push(
                spelled
                    .collect::<Vec<_>>()
                    .join(&format!("{delimiter}{space}")),
            );
            lines.extend((dice.below(8) == 0).then(String::new));
        }
        let text = lines.join(end) + dice.pick(&["", end]);
        let bytes = match dice.below(5) {
            0 => format!("\u{feff}{text}")
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect(),
            1 => encoding_rs::WINDOWS_1252.encode(&text).0.into_owned(),
            2 => gzip(format!("\u{feff}{text}").as_bytes()),
            _ => text.clone().into_bytes(),
        };
        let read = table(&bytes, &csv::Options::default()).map_err(|error| error.to_string());
        assert_eq!(read.as_ref().map(texts), Ok(expected), "for {text:?}");
    }
}

#[test]
fn damaged_dates() {
    let good = [
        "2024-01-31T12:30:15.5+01:00",
        "31/01/2024 1:05 PM",
        "Wed, 31 Jan 2024",
        "20240131",
        "Jan 2024",
        "1/31/24",
        "1700000000|%s",
        "31 01 24 5|%d %m %y %H",
    ];
    fuzz(&good.map(Vec::from), |bytes, _| {
        let text = String::from_utf8_lossy(bytes);
        let (cell, format) = text
            .split_once('|')
            .map_or((&*text, None), |(cell, format)| {
                (cell, Some(format.to_owned()))
            });
        let table = Table::blank(1).with("day", Cells::Text([cell].into_iter().collect()))?;
        let day_first = cell.starts_with('3').then_some(true);
        dates::parse(
            &table,
            &table.columns[0],
            &dates::Options {
                format,
                day_first,
                origin: "1970-01-01".into(),
            },
        )
        .map(drop)
    });
}

fn npy_file(header: &str, data: usize) -> Vec<u8> {
    [
        b"\x93NUMPY\x01\0",
        &(header.len() as u16).to_le_bytes()[..],
        header.as_bytes(),
        &vec![0; data],
    ]
    .concat()
}

/// The header's length is mended after the damage, which would otherwise seldom get past it.
#[test]
fn damaged_npy_headers() {
    let good = [
        "{'descr': '>i8', 'fortran_order': True, 'shape': (2, 3), }",
        "{'descr': '<f2', 'fortran_order': False, 'shape': (24L,), }",
        "{'descr': '<U2', 'fortran_order': False, 'shape': (2, 3), }",
    ];
    fuzz(&good.map(Vec::from), |header, engine| {
        let [with_data, without] = [48, 0].map(|data| {
            let file = npy_file(&String::from_utf8_lossy(header), data);
            npy::array(engine, &file[..], Length::AtMost(1 << 20))
                .map(drop)
                .map_err(super::in_file(Path::new("a.npy")))
        });
        with_data.or(without)
    });
}

#[test]
fn damaged_npy() {
    let good = [
        npy_file("{'descr':'<f8','fortran_order':False,'shape':(3,2)}", 48),
        npy_file("{'descr':'|b1','fortran_order':False,'shape':(0,9)}", 0),
    ];
    fuzz_file("a.npy", &good, |path, engine| {
        let whole = npy::read(path, engine)?;
        if let (Ok(rows), Some(&count @ 1..100)) = (npy::Rows::open(path), whole.shape().first())
            && let Ok(taken) = rows.take(engine, &(0..count).collect::<Vec<_>>())
        {
            assert_eq!(taken.to_bytes()?, whole.to_bytes()?);
        }
        Ok(())
    });
}

fn two_tensors() -> Vec<(String, nnscript_core::Tensor)> {
    [("a", DType::F16), ("b", DType::I32)]
        .map(|(name, dtype)| (name.to_owned(), Engine::cpu().ones([2, 3], dtype).unwrap()))
        .into()
}

#[test]
fn damaged_npz() {
    let good = [
        written("a.npz", |path| npy::write_archive(path, &two_tensors())),
        fixture("numpy_compressed.npz"),
    ];
    fuzz_file("a.npz", &good, |path, engine| {
        npy::Arrays::open(path)?
            .tensors_where(engine, |_| true)
            .map(drop)
    });
}

#[test]
fn damaged_parquet() {
    let good = [
        "pyarrow_v2.parquet",
        "polars.parquet",
        "reported/small.parquet",
    ]
    .map(fixture);
    fuzz(&good, |bytes, _| {
        let table = parquet::decode(bytes.to_vec().into(), None, &WATCH)?;
        assert!(
            texts(&table)
                .iter()
                .all(|(_, cells)| cells.len() == table.rows.len())
        );
        Ok(())
    });
}

#[test]
fn damaged_safetensors() {
    let good = written("a", |path| {
        safetensors::write(path, [("note", "x".into())], &two_tensors())
    });
    fuzz_file("a", &[good], |path, engine| {
        safetensors::Reader::open(path)?.tensors(engine).map(drop)
    });
}

#[test]
fn damaged_idx() {
    let bytes = b"\0\0\x08\x02\0\0\0\x02\0\0\0\x03abcdef";
    fuzz(
        &[
            bytes.into(),
            gzip(bytes),
            b"\0\0\x0e\x01\0\0\0\x01\0\0\0\0\0\0\0\0".into(),
        ],
        |bytes, engine| {
            idx::array(engine, input(bytes)?)
                .map(drop)
                .map_err(super::in_file(Path::new("a.idx")))
        },
    );
}

#[test]
fn damaged_cifar() {
    let mut archive = tar::Builder::new(Vec::new());
    for name in cifar::BATCHES {
        let mut header = tar::Header::new_gnu();
        header.set_size(3073);
        archive
            .append_data(&mut header, name, &[1; 3073][..])
            .unwrap();
    }
    let archive = archive.into_inner().unwrap();
    fuzz_file("c.tar", &[gzip(&archive), archive], |path, engine| {
        cifar::cifar10(path, engine).map(drop)
    });
}

#[test]
fn damaged_json() {
    let good = br#"{"a": [1, -2.5e3, "\u00e9", null], "b": {"c": true, "d": {"$float": "inf"}}}"#;
    fuzz_file("a.json", &[good.into()], |path, _| {
        json::read(path, Some(MEMORY_LIMIT)).map(drop)
    });
}

#[test]
fn damaged_images() {
    let picture = |channels| image::Image {
        height: 9,
        width: 17,
        channels,
        pixels: (0..9 * 17 * channels).map(|at| (at * 7) as u8).collect(),
    };
    let good = [("a.png", 4), ("a.png", 1), ("a.jpg", 3), ("a.jpg", 1)]
        .map(|(name, channels)| written(name, |path| image::write(path, &picture(channels), None)));
    let others = ["ramp.bmp", "ramp.gif", "ramp.webp"].map(fixture);
    fuzz(&[&good[..], &others].concat(), |bytes, _| {
        let image = image::decode(Cursor::new(bytes), bytes.len() as u64, Some(MEMORY_LIMIT))?;
        let filter = [
            image::Filter::Nearest,
            image::Filter::Bilinear,
            image::Filter::Antialiased,
        ][bytes.len() % 3];
        let mut count = 0;
        image::Resize {
            height: 12,
            width: 5,
            filter,
            crops: bytes.len().is_multiple_of(2),
        }
        .apply(&image, |value| {
            count += usize::from((0.0..255.5).contains(&value))
        });
        assert_eq!(count, 12 * 5 * image.channels);
        Ok(())
    });
}
