//! `read_csv(..).to_tensor()` beside the `csv` crate parsing the same file into a vector of `f32`.
//!
//! `cargo bench --bench csv -- [MEGABYTES]` prints each kind of file's best times of three, and
//! fails if ours is over the target.

use std::error::Error;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::Instant;

use nnscript::{Files, Host, Runner};
use nnscript_core::Engine;

/// Our time over the crate's.
const TARGET: f64 = 1.25;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

struct Silent;

impl Host for Silent {
    fn print(&self, _: &str) {}
}

fn main() -> Outcome {
    let megabytes = std::env::args()
        .find_map(|argument| argument.parse().ok())
        .unwrap_or(1000);
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("table.csv");
    let pixel: fn(u32) -> String = |bits| (bits >> 24).to_string();
    let measurement: fn(u32) -> String = |bits| format!("{:.6}", f64::from(bits as i32) / 1e7);
    let mut is_met = true;
    for (kind, columns, cell) in [("bytes", 784, pixel), ("decimals", 20, measurement)] {
        write_table(&path, megabytes * 1_000_000, columns, cell)?;
        let mut ours = f64::MAX;
        let mut theirs = f64::MAX;
        for _ in 0..3 {
            ours = ours.min(seconds(|| with_nnscript(folder.path()))?);
            theirs = theirs.min(seconds(|| with_the_crate(&path))?);
        }
        println!(
            "{megabytes} MB, {columns} columns of {kind}: {ours:.2} s, the csv crate {theirs:.2} \
             s, ratio {:.2}",
            ours / theirs
        );
        is_met &= ours / theirs <= TARGET;
    }
    if is_met {
        Ok(())
    } else {
        Err(format!("the target is a ratio of at most {TARGET}").into())
    }
}

fn write_table(path: &Path, bytes: usize, columns: usize, cell: fn(u32) -> String) -> Outcome {
    let mut file = BufWriter::new(File::create(path)?);
    let mut bits = 1u32;
    writeln!(
        file,
        "{}",
        (0..columns)
            .map(|column| format!("c{column}"))
            .collect::<Vec<_>>()
            .join(",")
    )?;
    let mut next = || {
        bits = bits.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        cell(bits)
    };
    let rows: String = (0..1000)
        .map(|_| (0..columns).map(|_| next()).collect::<Vec<_>>().join(",") + "\n")
        .collect();
    for _ in 0..bytes.div_ceil(rows.len()) {
        file.write_all(rows.as_bytes())?;
    }
    Ok(file.flush()?)
}

fn seconds(work: impl FnOnce() -> Outcome) -> Outcome<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

fn with_nnscript(folder: &Path) -> Outcome {
    let runner = Runner::new(&Engine::cpu(), Silent).files(Files::Within(folder.to_owned()));
    Ok(runner.run("bench", "read_csv(\"table.csv\").to_tensor();")?)
}

fn with_the_crate(path: &Path) -> Outcome {
    let mut reader = csv::Reader::from_path(path)?;
    let mut record = csv::StringRecord::new();
    let mut values = Vec::<f32>::new();
    while reader.read_record(&mut record)? {
        for cell in &record {
            values.push(cell.parse()?);
        }
    }
    std::hint::black_box(values);
    Ok(())
}
