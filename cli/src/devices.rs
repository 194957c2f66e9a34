//! `gpugc devices`: opens each back end, since nothing less shows that it works.

use gpugc::{Backend, Builder, Bytes, Error, Runtime};

use crate::replay::SIMULATED_BYTES;

/// More than a machine has. It ends the list if a broken driver never says "no such device".
const MOST_DEVICES: usize = 64;

pub(crate) fn list() -> String {
    let builder = |backend| Runtime::builder().environment(false).backend(backend);
    let mut rows = Vec::new();
    for ordinal in 0..MOST_DEVICES {
        match describe(builder(Backend::Cuda).device(ordinal)) {
            Err(Error::Unavailable(cause)) => {
                if ordinal == 0 {
                    rows.push(("cuda".into(), Err(cause.to_string())));
                }
                break;
            }
            opened => rows.push((format!("cuda:{ordinal}"), opened.map_err(|e| e.to_string()))),
        }
    }
    rows.push(("host".into(), describe(builder(Backend::Host)).map_err(|e| e.to_string())));
    let simulated = describe(builder(Backend::Sim).budget(SIMULATED_BYTES));
    rows.push(("sim".into(), simulated.map_err(|e| e.to_string())));
    let line = |(name, state): (String, Result<String, String>)| match state {
        Ok(description) => format!("{name:<8} available    {description}\n"),
        Err(cause) => format!("{name:<8} unavailable  {cause}\n"),
    };
    rows.into_iter().map(line).collect()
}

fn describe(builder: Builder) -> gpugc::Result<String> {
    let rt = builder.build()?;
    Ok(format!("{}, {}", rt.device_name(), Bytes(rt.stats().budget_bytes)))
}
