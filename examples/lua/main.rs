//! Lua with managed arrays as userdata, and Lua's own collector driven by device pressure.
//!
//! Lua sees a few dozen bytes for each array, so it has no reason of its own to collect. The hook
//! gives it one.

mod arrays;

#[path = "../logging.rs"]
mod logging;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use gpugc::{Backend, Bytes, Depth, Runtime};
use mlua::state::{GcGenParams, GcMode};
use mlua::{FromLuaMulti, Lua, MultiValue};

const CHURN: &[u8] = include_bytes!("churn.lua");

/// Runs a Lua script that has managed arrays.
#[derive(Parser)]
struct Options {
    /// The script. Without one, it churns through cyclic garbage
    script: Option<PathBuf>,
    /// The device memory it may hold, such as 16MiB
    #[arg(long)]
    budget: Option<Bytes>,
    /// auto, cuda or host
    #[arg(long, default_value = "auto")]
    backend: Backend,
    /// Fail rather than move idle arrays to the host
    #[arg(long)]
    no_evict: bool,
}

fn run<R: FromLuaMulti>(rt: &Runtime, name: &str, source: &[u8]) -> mlua::Result<R> {
    let lua = Lua::new();
    lua.gc_set_mode(GcMode::Generational(GcGenParams::default()));
    // The hook runs inside `rt.alloc`, so inside a call from Lua, where collecting is allowed.
    let weak = lua.weak();
    let _attached = rt.attach_hook(move |pressure| {
        let Some(lua) = weak.try_upgrade() else { return };
        let collected = match pressure.depth {
            Depth::Young => lua.gc_step().map(drop),
            Depth::Full => lua.gc_collect(),
        };
        if let Err(error) = collected {
            eprintln!("warning: Lua could not collect: {error}");
        }
    });
    arrays::register(&lua, rt)?;
    let source = source.strip_prefix("\u{feff}".as_bytes()).unwrap_or(source);
    // Lua does not check bytecode, so only text is accepted.
    lua.load(source).set_name(format!("@{name}")).set_mode(mlua::chunk::ChunkMode::Text).call(())
}

fn run_script(options: &Options) -> Result<(), Box<dyn std::error::Error>> {
    let builder = Runtime::builder().backend(options.backend).evict(!options.no_evict);
    let rt =
        options.budget.iter().fold(builder, |builder, bytes| builder.budget(bytes.0)).build()?;
    let (name, source) = match &options.script {
        None => ("churn.lua".into(), CHURN.to_vec()),
        Some(path) => {
            let source =
                std::fs::read(path).map_err(|error| format!("{}: {error}", path.display()))?;
            (path.to_string_lossy(), source)
        }
    };
    for value in run::<MultiValue>(&rt, &name, &source)? {
        println!("{}", value.to_string()?);
    }
    let (stats, device) = (rt.stats(), rt.device_name());
    eprintln!(
        "{} arrays in at most {} of {device}, with {} young and {} full collections",
        stats.allocations,
        Bytes(stats.peak_reserved_bytes),
        stats.young_collections,
        stats.full_collections,
    );
    Ok(())
}

fn main() -> ExitCode {
    logging::init();
    match run_script(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUDGET: usize = 16 << 20;

    fn runtime() -> Runtime {
        let builder = Runtime::builder().environment(false).backend(Backend::Host);
        builder.budget(BUDGET).evict(false).build().unwrap()
    }

    #[test]
    fn a_hundred_times_the_budget_passes_through_cycles() {
        let rt = runtime();
        // Round i leaves 2 i in its last array, so the total is twice the sum of 1 to 850.
        assert_eq!(run::<f64>(&rt, "churn", CHURN).unwrap(), 850.0 * 851.0);
        assert!(rt.stats().allocations as usize * (1 << 20) >= 100 * BUDGET);
        assert_eq!((rt.stats().live_bytes, rt.stats().cleanup_errors), (0, 0));
    }

    #[test]
    fn cycles_that_die_old_are_collected() {
        let script = b"for i = 1, 20 do
            local node = { value = array.full(3 << 20, i) }
            node.self = node
            for _ = 1, 4 do collectgarbage('step') end
        end";
        run::<()>(&runtime(), "old", script).unwrap();
    }

    #[test]
    fn arrays_compute() {
        let script = b"local a = array.of { 1, 2, 3 }
            local b = a * a + array.full(3, 0.5) * a
            return #b, b[1], b[3], #(array.of {} + array.full(0, 1))";
        let results: (usize, f32, f32, usize) = run(&runtime(), "compute", script).unwrap();
        assert_eq!(results, (3, 1.5, 10.5, 0));
    }

    #[test]
    fn mistakes_are_lua_errors_that_can_be_caught() {
        for (mistake, cause) in [
            ("return array.full(2, 0) + array.full(3, 0)", "2 and 3 elements"),
            ("return array.full(2, 0)[3]", "no element 3"),
            ("return array.full(2, 0)[0]", "no element 0"),
            ("local a = array.full(2, 0) a:free() return a[1]", "was freed"),
            ("return array.full(1 << 30, 0)", "out of device memory"),
        ] {
            let script = format!("return tostring(select(2, pcall(function() {mistake} end)))");
            let message: String = run(&runtime(), "mistake", script.as_bytes()).unwrap();
            assert!(message.contains(cause), "{message}");
        }
    }
}
