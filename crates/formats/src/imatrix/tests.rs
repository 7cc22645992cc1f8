use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn read(bytes: &[u8]) -> Result<Imatrix, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Imatrix::read(file.path())
}

fn written(sums: [f32; 6]) -> (Imatrix, Vec<u8>) {
    let entries =
        [("blk.0.ffn_up_exps.weight".into(), ImatrixEntry { sums: sums.into(), counts: vec![2, 0, 4] })];
    let imatrix =
        Imatrix { entries: entries.into(), datasets: vec!["a.txt".into()], chunks: 3, chunk_size: 8 };
    let file = tempfile::NamedTempFile::new().unwrap();
    imatrix.write(file.path()).unwrap();
    (imatrix, std::fs::read(file.path()).unwrap())
}

fn legacy(calls: i32, ending: bool) -> Vec<u8> {
    let number = |n: i32| n.to_le_bytes().to_vec();
    let values = [8.0_f32, 2.0].map(f32::to_le_bytes).concat();
    let entries = [number(1), number(1), b"w".into(), number(calls), number(2), values];
    let ending = ending.then(|| [number(7), number(5), b"a.txt".into()].concat());
    [entries.concat(), ending.unwrap_or_default()].concat()
}

#[test]
fn each_expert_has_its_own_mean_and_an_unreached_one_has_ones() {
    let (imatrix, bytes) = written([2.0, 4.0, 0.0, 0.0, 2.0, 0.0]);
    assert_eq!(read(&bytes).unwrap(), imatrix);
    let entry = imatrix.entries.values().next().unwrap();
    let weights: Vec<_> = (0..3).flat_map(|expert| entry.weights(expert, 2)).collect();
    assert_eq!(weights, [1.0, 2.0, 1.0, 1.0, 0.5, 0.0]);
}

#[test]
fn the_older_format_is_read_with_and_without_its_ending() {
    for (calls, ending, second_expert) in [(4, true, 0.5), (0, false, 2.0)] {
        let imatrix = read(&legacy(calls, ending)).unwrap();
        assert_eq!(imatrix.entries["w"].weights(1, 1).collect::<Vec<_>>(), [second_expert]);
        assert_eq!((imatrix.chunks, imatrix.datasets.len()), if ending { (7, 1) } else { (0, 0) });
    }
}

#[test]
fn what_cannot_weigh_a_column_is_refused() {
    let cases = [
        (written([1.0, f32::NAN, 0.0, 0.0, 0.0, 0.0]).1, "holds a NaN"),
        (written([1.0, -1.0, 0.0, 0.0, 0.0, 0.0]).1, "negative"),
        (legacy(1, false)[..20].to_vec(), "cut short"),
        (b"This is a text, not a matrix.".to_vec(), "neither"),
        (vec![0; 4], "no entries"),
    ];
    for (bytes, words) in cases {
        let message = read(&bytes).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(128) })]

    #[test]
    fn a_damaged_file_is_refused_or_usable(is_gguf: bool, place: prop::sample::Index, byte: u8) {
        let mut bytes = if is_gguf { written([1.0; 6]).1 } else { legacy(2, true) };
        *place.get_mut(&mut bytes) = byte;
        for entry in read(&bytes).into_iter().flat_map(|imatrix| imatrix.entries.into_values()) {
            prop_assert!(entry.weights(0, entry.sums.len()).all(f32::is_finite));
        }
    }
}
