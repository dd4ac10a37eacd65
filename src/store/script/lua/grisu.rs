//! A double's digits by Grisu2 (Loitsch, 2010), which Redis uses for a command's arguments.
//!
//! They are nearly always the shortest that name the double, as Rust's own are. For about one double
//! in a thousand the two differ, and a script would then store other text than it does in Redis.

use std::sync::LazyLock;

/// The number `bits * 2^exponent`.
#[derive(Clone, Copy)]
struct Binary {
    bits: u64,
    exponent: i32,
}

/// Every eighth power of ten from 10^-348 on, each with its decimal exponent.
static POWERS: LazyLock<Vec<(i32, Binary)>> = LazyLock::new(|| {
    (-348..=340)
        .step_by(8)
        .map(|it| (it, power_of_ten(it)))
        .collect()
});

/// It works with 120 bits, so the error stays far below the 64 that are kept.
fn power_of_ten(power: i32) -> Binary {
    let (mut bits, mut exponent) = (1_u128 << 119, -119);
    for _ in 0..power.abs() {
        (bits, exponent) = match power {
            0.. => (bits * 10, exponent),
            _ => ((bits << 8) / 10, exponent - 8),
        };
        let excess = 8 - bits.leading_zeros();
        (bits, exponent) = (bits >> excess, exponent + excess.cast_signed());
    }
    Binary {
        bits: ((bits + (1 << 55)) >> 56) as u64,
        exponent: exponent + 56,
    }
}

/// The power that scales a number with this binary exponent to one with 32 to 60 fractional bits.
/// Where two would do, the search must start where Redis's does.
fn scale_for(exponent: i32) -> (i32, Binary) {
    let estimate = (f64::from(-(exponent + 87)) * std::f64::consts::LOG10_2) as i32;
    let mut index = ((estimate + 348) / 8) as usize;
    loop {
        match exponent + POWERS[index].1.exponent + 64 {
            ..-60 => index += 1,
            -31.. => index -= 1,
            _ => return POWERS[index],
        }
    }
}

/// The digits of a positive, finite number, and the power of ten that the last of them stands for.
pub fn digits(number: f64) -> (u64, i32) {
    const HIDDEN: u64 = 1 << 52;
    let (fraction, biased) = (number.to_bits() % HIDDEN, (number.to_bits() >> 52) as i32);
    let (bits, exponent) = (
        fraction + HIDDEN * u64::from(biased > 0),
        biased.max(1) - 1075,
    );
    // The number and the midpoints to its neighbours, in quarters of its last place.
    let below = if bits == HIDDEN { 1 } else { 2 };
    let shift = (4 * bits + 2).leading_zeros();
    let exponent = exponent - 2 - shift.cast_signed();
    let (power, scale) = scale_for(exponent);
    let [low, middle, high] = [4 * bits - below, 4 * bits, 4 * bits + 2]
        .map(|it| (u128::from(it << shift) * u128::from(scale.bits) + (1 << 63)) >> 64);
    let (low, high) = (low + 1, high - 1);

    // Digits of `high` are taken until what is left of it fits between the midpoints.
    let mut unit = 10_u128.pow(9) << -(exponent + scale.exponent + 64);
    let (mut rest, mut room, mut distance) = (high, high - low, high - middle);
    let (mut digits, mut place) = (0, 9);
    loop {
        (digits, rest) = (digits * 10 + (rest / unit) as u64, rest % unit);
        if rest < room || rest == room && place >= 0 {
            break;
        } else if place > 0 {
            unit /= 10;
        } else {
            (rest, room, distance) = (rest * 10, room * 10, distance * 10);
        }
        place -= 1;
    }
    // The last digit is lowered for as long as that comes closer to the number.
    while rest < distance
        && room - rest >= unit
        && (rest + unit < distance || distance - rest > rest + unit - distance)
    {
        (digits, rest) = (digits - 1, rest + unit);
    }
    (digits, place - power)
}
