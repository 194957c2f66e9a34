//! Warnings, gathered by kind: a million rows of one kind make one line, and hide no other kind.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Warning {
    NotARow,
    RepeatedHeader,
    FailedAllocation,
    NullPointer,
    UnknownFree,
    UnknownUse,
    FreedBeforeLaunch,
    NoLaunch,
    CutShort,
    MaybeCutShort,
    TruncatedGzip,
    UnreadableTime,
}

impl Warning {
    fn text(self) -> &'static str {
        match self {
            Self::NotARow => "skipped a title or comment",
            Self::RepeatedHeader => "skipped a repeated header",
            Self::FailedAllocation => "skipped an allocation that failed",
            Self::NullPointer => "skipped a row with a null pointer",
            Self::UnknownFree => "skipped the free of a block that is not live in the log",
            Self::UnknownUse => "skipped the use of a block that is not live in the log",
            Self::FreedBeforeLaunch => "skipped the use of a block that is freed before its launch",
            Self::NoLaunch => "skipped a use that has no launch after it on its stream",
            Self::CutShort => "skipped the last line, which is cut short",
            Self::MaybeCutShort => {
                "skipped the last line, whose size may be cut short; if it is whole, end it with \
                 a line break"
            }
            Self::TruncatedGzip => "the compressed file is cut short, so the log ends here",
            Self::UnreadableTime => {
                "the time is not like 13:05:59.000123, so the log's duration is unknown"
            }
        }
    }
}

/// Each kind that has occurred, with its first line and its count.
#[derive(Default)]
pub(super) struct Warnings(Vec<(Warning, u64, u64)>);

impl Warnings {
    pub(super) fn add(&mut self, warning: Warning, line: u64) {
        match self.0.iter_mut().find(|(kind, ..)| *kind == warning) {
            Some((.., count)) => *count += 1,
            None => self.0.push((warning, line, 1)),
        }
    }

    /// The line in which the log ends, if it is certain that the rest is missing.
    pub(super) fn cut_short_at(&self) -> Option<u64> {
        let is_cut = |kind| matches!(kind, Warning::CutShort | Warning::TruncatedGzip);
        self.0.iter().find_map(|&(kind, line, _)| is_cut(kind).then_some(line))
    }

    /// A line number and a message for each kind.
    pub(super) fn summarise(self) -> impl Iterator<Item = (u64, String)> {
        self.0.into_iter().map(|(kind, line, count)| match count - 1 {
            0 => (line, kind.text().into()),
            more => (line, format!("{} (and {more} more like it)", kind.text())),
        })
    }
}
