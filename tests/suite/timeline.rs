//! The timeline and its page.

use std::time::Duration;

use gpugc::sim::Simulator;
use gpugc::{Array, Backend, Heap, Runtime, Stream, Timeline};

use crate::support::{GIB, KIB, MIB, tie};

/// A simulated device with no bytes behind it, a clock and a timeline.
struct Run {
    rt: Runtime,
    stream: Stream,
    timeline: Timeline,
    now: Duration,
}

impl Run {
    fn new(budget: usize) -> Self {
        let simulator = Simulator::builder().backed(false).build().unwrap();
        let builder = Runtime::builder().environment(false).backend(Backend::Sim);
        let rt = builder.simulator(&simulator).page_size(2 * MIB).budget(budget).build().unwrap();
        Self { stream: rt.stream().unwrap(), rt, timeline: Timeline::new(), now: Duration::ZERO }
    }

    fn sample(&mut self) {
        self.timeline.sample(&self.rt, self.now);
        self.now += Duration::from_millis(1);
    }

    #[track_caller]
    fn alloc(&mut self, bytes: usize) -> Array<u32> {
        self.sample();
        let array = self.rt.zeros(bytes / 4, &self.stream).unwrap();
        self.sample();
        array
    }

    fn labelled(&mut self, bytes: usize, label: &str) -> Array<u32> {
        self.sample();
        let array = self.rt.zeros(bytes / 4, &self.stream).unwrap();
        array.set_label(label);
        self.sample();
        array
    }

    fn page(&self) -> String {
        let page = self.timeline.to_html("Training on the simulator");
        assert!(!page.contains("NaN") && !page.contains("inf%") && page.ends_with("</html>\n"));
        page
    }
}

#[track_caller]
fn assert_has(page: &str, text: &str) {
    assert!(page.contains(text), "the page lacks {text:?}");
}

/// Weights, and steps that leave cycles behind. Then longer batches, which do not fit.
fn training() -> Run {
    let (mut run, heap) = (Run::new(GIB), Heap::new());
    let _attached = run.rt.attach(&heap);
    let embeddings = run.labelled(96 * MIB, "embeddings");
    let _pin = embeddings.pin(&run.stream).unwrap();
    let weights: Vec<_> = (0..8).map(|_| run.labelled(20 * MIB, "weights")).collect();
    let (stream, mut checkpoints, mut losses) = (run.stream.clone(), Vec::new(), Vec::new());
    for step in 0..24 {
        let size = if (14..20).contains(&step) { 44 + 3 * (step % 3) } else { 14 + step % 3 } * MIB;
        let mut activations = Vec::new();
        for layer in &weights {
            let _guard = layer.read(&stream).unwrap();
            activations.push(run.labelled(size, "activations"));
            tie(&heap, run.alloc(6 * MIB));
        }
        let _guard = weights[0].read(&stream).unwrap();
        let _workspace = run.labelled(3 * size, "workspace");
        while activations.pop().is_some() {
            run.labelled(20 * MIB, "gradients");
        }
        losses.push(run.alloc(MIB));
        if step % 2 == 1 && step < 20 {
            checkpoints.push(run.labelled(40 * MIB, "checkpoints"));
        }
        if step == 20 {
            checkpoints.clear();
        }
    }
    run
}

#[test]
fn collections_moves_and_evictions_are_marked() {
    let page = training().page();
    // Left for a look in a browser. It is the page in the README's picture.
    std::fs::write(concat!(env!("CARGO_TARGET_TMPDIR"), "/training.html"), &page).unwrap();
    for class in ["mark young", "mark full", "mark move", "mark evict", "budget", "pinned"] {
        assert_has(&page, &format!(r#" class="{class}" x"#));
    }
}

#[test]
fn a_quiet_run_has_no_marks_and_no_distant_budget() {
    let mut run = Run::new(GIB);
    run.alloc(MIB);
    let page = run.page();
    assert!(!page.contains(r#"class="mark"#) && !page.contains(r#"class="budget"#));
}

#[test]
fn one_peak_in_a_million_samples_survives_in_a_small_page() {
    let mut run = Run::new(GIB);
    let _base = run.labelled(MIB, "base");
    for index in 0..1_000_000 {
        if index == 123_456 {
            run.labelled(77 * MIB, "spike");
        }
        run.sample();
    }
    let page = run.page();
    assert_eq!(page.matches("at most:\n78.00 MiB live").count(), 1);
    assert_has(&page, "exactly at the peak");
    assert_has(&page, "<td>spike<td>1<td>77.00 MiB");
    assert!(page.len() < 100 * KIB, "{}", page.len());
}

#[test]
fn the_map_of_many_blocks_is_small_and_near_the_peak() {
    let mut run = Run::new(GIB);
    let _all: Vec<_> = (0..20_000).map(|i| run.labelled(KIB, &format!("array {i}"))).collect();
    let page = run.page();
    let (before, _) = page.split_once("%) below the peak").unwrap();
    assert!(before.rsplit_once('(').unwrap().1.parse::<f64>().unwrap() <= 1.0);
    assert_has(&page, " other holders");
    assert!(page.len() < 400 * KIB, "{}", page.len());
}

#[test]
fn holders_are_grouped_by_label_or_else_by_line() {
    let mut run = Run::new(GIB);
    let _labelled = [MIB, 2 * MIB].map(|bytes| run.labelled(bytes, "weights"));
    let (_plain, line) = ([MIB; 4].map(|bytes| run.alloc(bytes)), line!());
    let page = run.page();
    let by_line = page.find(&format!("timeline.rs:{line}</code><td>4<td>4.00 MiB")).unwrap();
    assert!(by_line < page.find("<td>weights<td>2<td>3.00 MiB").unwrap());
}

#[test]
fn a_label_set_after_the_peak_was_sampled_is_shown() {
    let mut run = Run::new(GIB);
    let array = run.alloc(MIB);
    array.set_label("late");
    run.sample();
    assert_has(&run.page(), "<td>late<td>1<td>1.00 MiB");
}

#[test]
fn hostile_labels_and_titles_stay_text() {
    let hostile = "</title><script>a('&\")</script>\0\n\u{202e}";
    let shown = r"&lt;/title&gt;&lt;script&gt;a(&#39;&amp;&quot;)&lt;/script&gt;\u{0}\n\u{202e}";
    let mut run = Run::new(GIB);
    let _arrays = [hostile, &format!("<{}>", "é".repeat(MIB))].map(|text| run.labelled(MIB, text));
    let page = run.timeline.to_html(hostile);
    // The title, the heading, the block's tooltip and the table.
    assert_eq!(page.matches(shown).count(), 4);
    assert!(!page.contains("<script") && !page.contains(['\0', '\u{202e}']));
    assert_has(&page, "é…é");
    assert!(page.len() < 100 * KIB, "{}", page.len());
}

#[test]
fn any_clock_gives_a_chart() {
    type Clock = fn(u64) -> Duration;
    let clocks: [(Clock, bool); 5] = [
        (|i| Duration::from_secs(1 << 40) + Duration::from_millis(i), true),
        (|i| Duration::from_millis(i ^ 7), true),
        (|_| Duration::ZERO, false),
        (|i| Duration::from_millis(5000 - i), false),
        (|i| if i == 9 { Duration::MAX } else { Duration::from_millis(i) }, false),
    ];
    for (clock, timed) in clocks {
        let mut run = Run::new(GIB);
        for index in 0..3000 {
            let _spike = (index == 2000).then(|| run.rt.alloc::<u8>(5 * MIB, &run.stream).unwrap());
            run.timeline.sample(&run.rt, clock(index));
        }
        let page = run.page();
        assert_has(&page, if timed { "time since the first sample" } else { "samples, in order" });
        assert_eq!(page.matches("at most:\n5.00 MiB live").count(), 1);
    }
}

#[test]
fn no_samples_or_one_make_a_page() {
    let mut run = Run::new(GIB);
    assert_has(&run.page(), "No samples");
    run.sample();
    assert_has(&run.page(), "1 sample.");
    assert_has(&run.page(), "No array was on the device");
}
