//! The two forms of `torch.save`, written opcode by opcode.

use super::*;

const STORAGE: [f32; 12] = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0, 10.0, 11.0];

/// A tensor's name, offset, shape, strides and values.
type Window<'a> = (&'a str, u8, &'a [u8], &'a [u8], &'a [f32]);

const WINDOWS: [Window; 6] = [
    ("rows", 6, &[2, 3], &[3, 1], &[6.0, 7.0, 8.0, 9.0, 10.0, 11.0]),
    ("columns", 1, &[2, 3], &[1, 4], &[1.0, 5.0, 9.0, 2.0, 6.0, 10.0]),
    ("gaps", 0, &[2, 1, 2], &[6, 0, 2], &[0.0, 2.0, 6.0, 8.0]),
    ("cropped", 1, &[2, 2], &[4, 1], &[1.0, 2.0, 5.0, 6.0]),
    ("scalar", 11, &[], &[], &[11.0]),
    ("empty", 0, &[0, 3], &[3, 1], &[]),
];

fn text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

fn state(windows: &[Window]) -> Vec<u8> {
    let tuple = |numbers: &[u8]| {
        [&b"("[..], &numbers.iter().flat_map(|n| [b'K', *n]).collect::<Vec<_>>(), b"t"].concat()
    };
    let mut pickle = b"\x80\x02ccollections\nOrderedDict\nq\x00)R(".to_vec();
    for (name, offset, shape, strides, _) in windows {
        let storage =
            [&b"("[..], &text("storage"), b"ctorch\nFloatStorage\n", &text("0"), &text("cpu"), b"K\x0ctQ"];
        let arguments = [storage.concat(), vec![b'K', *offset], tuple(shape), tuple(strides)].concat();
        pickle.extend(
            [&text(name), &b"ctorch._utils\n_rebuild_tensor_v2\n("[..], &arguments, b"\x89h\x00)RtR"]
                .concat(),
        );
    }
    [&pickle[..], b"u}b."].concat()
}

/// With `is_wide`, every size and offset is in a 64-bit field, as in a file of over 4 GiB.
fn archive(pickle: &[u8], is_wide: bool) -> Vec<u8> {
    let mut file = Vec::new();
    let mut directory = Vec::new();
    let narrow = |number: usize| if is_wide { u32::MAX } else { number as u32 }.to_le_bytes();
    let wide = |numbers: &[usize]| numbers.iter().flat_map(|n| (*n as u64).to_le_bytes()).collect::<Vec<_>>();
    for (name, data) in
        [("m/data.pkl", pickle), ("m/byteorder", b"little"), ("m/data/0", &floats("", &[], &STORAGE).3)]
    {
        let size = narrow(data.len());
        let name_len = [name.len() as u8, 0];
        let extra = [&[1, 0, 24, 0], &wide(&[data.len(), data.len(), file.len()])[..]].concat();
        let fields =
            [&b"PK\x01\x02"[..], &[0; 16], &size, &size, &name_len, &[28, 0], &[0; 10], &narrow(file.len())];
        directory.extend([&fields.concat(), name.as_bytes(), &extra].concat());
        file.extend(
            [&b"PK\x03\x04"[..], &[0; 22], &name_len, &[3, 0], name.as_bytes(), b"pad", data].concat(),
        );
    }
    let size = directory.len();
    let start = file.len();
    if is_wide {
        directory.extend([&b"PK\x06\x06"[..], &[0; 36], &wide(&[size, start])].concat());
        directory.extend([&b"PK\x06\x07"[..], &[0; 4], &wide(&[start + size]), &[1, 0, 0, 0]].concat());
    }
    [&file[..], &directory, b"PK\x05\x06", &[0; 8], &narrow(size), &narrow(start), &[0; 2]].concat()
}

fn stream(pickle: &[u8]) -> Vec<u8> {
    let start = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.\x80\x02}.";
    [&start[..], pickle, b"]", &text("0"), b"a.", &12_u64.to_le_bytes(), &floats("", &[], &STORAGE).3]
        .concat()
}

fn forms(pickle: &[u8]) -> [Vec<u8>; 3] {
    [archive(pickle, false), archive(pickle, true), stream(pickle)]
}

fn folder(bytes: Vec<u8>) -> Folder {
    Folder::default().with("pytorch_model.bin", bytes)
}

#[test]
fn windows_on_one_storage_are_read_in_each_form() {
    for bytes in forms(&state(&WINDOWS)) {
        let checkpoint = folder(bytes).checkpoint().unwrap();
        for (order, (name, .., wanted)) in WINDOWS.into_iter().enumerate() {
            let tensor = &checkpoint.tensors()[name];
            assert_eq!(tensor.order, order);
            for (start, end) in (0..=wanted.len()).flat_map(|end| (0..=end).map(move |start| (start, end))) {
                let mut part = vec![0.0; end - start];
                tensor.read(start, &mut part).unwrap();
                assert_eq!(part, wanted[start..end], "{name}");
            }
        }
    }
}

#[test]
fn a_long_pickle_is_read_to_its_end() {
    let padded = [text(&" ".repeat(1 << 19)), state(&WINDOWS)].concat();
    assert_eq!(values(&folder(stream(&padded)).checkpoint().unwrap().tensors()["scalar"]), [11.0]);
}

#[test]
fn a_pickle_that_names_anything_else_is_refused_by_that_name() {
    let stacked = [&text("argparse")[..], &text("Namespace"), b"\x93."].concat();
    for pickle in [&b"cargparse\nNamespace\n)R."[..], b"(iargparse\nNamespace\n.", &stacked] {
        forms(pickle)
            .map(folder)
            .iter()
            .for_each(|folder| folder.is_refused("would run `argparse.Namespace`"));
    }
}

#[test]
fn what_is_no_dictionary_of_tensors_is_refused() {
    let cases = [
        (state(&[("far", 7, &[2, 3], &[3, 1], &[])]), "\"far\" reaches outside its storage"),
        (state(&[("huge", 0, &[255; 5], &[0; 5], &[])]), "\"huge\" reaches outside its storage"),
        ([&b"}"[..], &text("model"), b"}s."].concat(), "other than a dictionary of tensors"),
        (b"]q\x00h\x00a.".into(), "other than a dictionary of tensors"),
        ([&b")"[..], &[0x85; 100_000], b"."].concat(), "other than a dictionary of tensors"),
        (vec![b'('; 5 << 20], "objects"),
    ];
    for (pickle, words) in cases {
        folder(archive(&pickle, false)).is_refused(words);
    }
    let mut compressed = archive(&state(&WINDOWS), false);
    let entry = compressed.windows(4).position(|bytes| bytes == b"PK\x01\x02").unwrap();
    compressed[entry + 10] = 8;
    folder(compressed).is_refused("compressed");
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    for bytes in forms(&state(&WINDOWS[..2])) {
        for end in 0..bytes.len() {
            folder(bytes[..end].into()).is_refused("pytorch_model.bin is not a whole PyTorch file");
        }
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_damaged_file_is_refused_or_stays_inside_itself(
        form in 0..3_usize,
        changes in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![Just(0), Just(255), any::<u8>()], 1..9_usize), 1..3),
    ) {
        let mut bytes = forms(&state(&WINDOWS[1..3]))[form].clone();
        for (at, byte, run) in changes {
            let at = at.index(bytes.len() - run);
            bytes[at..at + if byte % 255 == 0 { run } else { 1 }].fill(byte);
        }
        folder(bytes).survives();
    }
}
