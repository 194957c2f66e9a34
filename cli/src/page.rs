//! The file that `--html` names. It is checked before the work, and changed only after it.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::failure::Failure;

pub(crate) struct PageFile {
    path: PathBuf,
    file: File,
    /// It was made only to see that it can be, and has no page yet.
    provisional: bool,
}

impl PageFile {
    pub(crate) fn open(path: &Path, log: &Path) -> Result<Self, Failure> {
        let refuse =
            |cause: &str| Failure::bad_input(cause).at(format_args!("--html {}", path.display()));
        if path == Path::new("-") {
            return Err(refuse("standard output is for the result; name a file"));
        }
        let log = about_log(log).ok();
        if let (Ok(page), Some(log)) = (fs::metadata(path), &log) {
            // Unlike names, these see through links and redirection.
            if (page.dev(), page.ino()) == (log.dev(), log.ino()) {
                return Err(refuse("this is the log; name another file"));
            }
            // A pipe does not say which file feeds it.
            if !log.is_file() && page.is_file() && !is_empty_or_markup(path) {
                return Err(refuse("this is not a page, and may be the log; name another file"));
            }
        }
        let opened = match File::create_new(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                File::options().write(true).open(path).map(|file| (file, false))
            }
            created => created.map(|file| (file, true)),
        };
        let (file, provisional) =
            opened.map_err(|error| refuse(&format!("cannot be written: {error}")))?;
        Ok(Self { path: path.into(), file, provisional })
    }

    pub(crate) fn write(mut self, html: &str) -> Result<(), Failure> {
        match self.replace(html) {
            Err(error) if error.kind() != ErrorKind::BrokenPipe => {
                let failure = Failure::failed(format_args!("cannot write the page: {error}"));
                Err(failure.at(self.path.display()))
            }
            _ => {
                self.provisional = false;
                Ok(())
            }
        }
    }

    fn replace(&mut self, html: &str) -> io::Result<()> {
        // A pipe or a device has no length.
        if self.file.metadata()?.is_file() {
            self.file.set_len(0)?;
        }
        self.file.write_all(html.as_bytes())
    }
}

impl Drop for PageFile {
    fn drop(&mut self) {
        if self.provisional {
            _ = fs::remove_file(&self.path);
        }
    }
}

fn about_log(log: &Path) -> io::Result<Metadata> {
    if log == Path::new("-") {
        File::from(io::stdin().as_fd().try_clone_to_owned()?).metadata()
    } else {
        fs::metadata(log)
    }
}

fn is_empty_or_markup(path: &Path) -> bool {
    let mut first = [b'<'];
    File::open(path).and_then(|mut file| file.read(&mut first)).is_ok() && first == *b"<"
}
