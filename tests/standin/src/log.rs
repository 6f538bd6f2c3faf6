//! A log of the calls that the behaviours observe, one line each, in the file named by `STANDIN_LOG`.

use std::io::Write;

use crate::variable;

pub fn log(line: String) {
    if let Some(path) = variable::<String>("STANDIN_LOG") {
        let mut file =
            std::fs::File::options().create(true).append(true).open(path).expect("STANDIN_LOG must be writable");
        file.write_all((line + "\n").as_bytes()).expect("STANDIN_LOG must be writable");
    }
}
