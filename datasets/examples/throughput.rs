//! How fast a data set opens, and how many training pictures a second its loader gives.
//!
//! `cargo run --release -p smolder-datasets --example throughput -- DATA [SIZE] [EPOCHS]`

use std::error::Error;
use std::num::NonZeroUsize;
use std::time::Instant;

use smolder_datasets::{Crop, ImageData, ImageOptions, Interpolation, Loader, Order, Transform};

const BATCH_SIZE: NonZeroUsize = NonZeroUsize::new(32).unwrap();

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().ok_or("expected DATA [SIZE] [EPOCHS]")?;
    let size = arguments.next().map_or(Ok(224), |size| size.parse())?;
    let epochs = arguments.next().map_or(Ok(7), |epochs| epochs.parse())?;

    let start = Instant::now();
    let images = ImageData::open(path.as_ref(), &ImageOptions::default())?.train;
    println!("opened in {:.2?}", start.elapsed());

    let transform = Transform {
        size,
        crop: Crop::Random { flip: true },
        interpolation: Interpolation::Bilinear,
    };
    let cached = Loader::new(
        images.clone(),
        transform,
        BATCH_SIZE,
        Order::Shuffled { seed: 0 },
    );
    let uncached = cached.clone().with_cache(0);
    let strong = uncached.clone().with_strong(true);
    for (name, loader) in [
        ("no cache", uncached),
        ("strong, no cache", strong),
        ("cache", cached),
    ] {
        let mut rates = Vec::new();
        for epoch in 0..epochs {
            let start = Instant::now();
            loader.epoch(epoch).try_for_each(|batch| batch.map(drop))?;
            rates.push(images.len() as f64 / start.elapsed().as_secs_f64());
        }
        rates.sort_by(f64::total_cmp);
        let median = rates.get(epochs / 2).ok_or("no epochs")?;
        println!("{name}: {median:.0} pictures a second");
    }
    Ok(())
}
