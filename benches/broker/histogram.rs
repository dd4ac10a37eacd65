//! Latencies in nanoseconds, kept to within 2%.

/// Buckets for each power of two.
const STEPS: usize = 64;

pub struct Histogram {
    counts: Box<[u64; STEPS * 64]>,
}

impl Default for Histogram {
    fn default() -> Self {
        Self {
            counts: Box::new([0; STEPS * 64]),
        }
    }
}

impl Histogram {
    #[inline]
    pub fn record(&mut self, nanoseconds: u64) {
        let shift = (nanoseconds | STEPS as u64).ilog2() - STEPS.ilog2();
        self.counts[shift as usize * STEPS + (nanoseconds >> shift) as usize] += 1;
    }

    pub fn merge(&mut self, other: &Self) {
        for (count, more) in self.counts.iter_mut().zip(other.counts.iter()) {
            *count += more;
        }
    }

    /// The latency in microseconds that this share of the samples does not exceed.
    pub fn quantile(&self, share: f64) -> f64 {
        let rank = (self.counts.iter().sum::<u64>() as f64 * share).ceil() as u64;
        let mut seen = 0;
        let bucket = self.counts.iter().position(|count| {
            seen += count;
            seen >= rank.max(1)
        });
        bucket.map_or(f64::NAN, |bucket| {
            let shift = (bucket / STEPS).saturating_sub(1);
            ((bucket - shift * STEPS) << shift) as f64 / 1e3
        })
    }
}
