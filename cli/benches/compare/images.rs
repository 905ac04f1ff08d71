//! The latency that an image adds to a prompt.

use agentd_testkit::Reply;
use image::{Rgb, RgbImage};

use crate::measure::{find_peer, measure_medians, print_row, time_command};
use crate::turns::{build_interactive_pi_command, create_env};

pub fn bench_images() {
    let env = create_env();
    let pi = find_peer("pi");
    let mut rng = fastrand::Rng::with_seed(1);
    env.model.set_default_reply(|_| Reply::text("Seen."));
    let mut generate_shade = |position: u32| (position / 20) as u8 + rng.u8(..30);
    let photo = RgbImage::from_fn(4000, 3000, |x, y| {
        Rgb([generate_shade(x), generate_shade(y), generate_shade(x.abs_diff(y))])
    });
    let mut generate_text_pixel =
        |x: u32, y: u32| if y % 40 < 18 && x % 90 < 70 && rng.u8(..3) == 0 { 0 } else { u8::MAX };
    let screenshot = RgbImage::from_fn(1440, 900, |x, y| Rgb([generate_text_pixel(x, y); 3]));
    for (description, file_name, test_image) in
        [("a screenshot", "screen.png", screenshot), ("a 12-megapixel photograph", "photo.jpg", photo)]
    {
        test_image.save(env.project.join(file_name)).unwrap();
        let mention = format!("@{file_name}");
        let verify_image_sent = |milliseconds| {
            assert!(env.model.take_requests()[0].as_text().contains("data:image/"));
            Some(milliseconds)
        };
        let mut time_agentd = || verify_image_sent(time_command(&mut env.build_command(&["-p", &mention])));
        let mut time_pi = || {
            verify_image_sent(time_command(
                build_interactive_pi_command(&env, pi.clone()?, 0).args(["-p", &mention, "Look."]),
            ))
        };
        let times = measure_medians(5, &mut [&mut time_agentd, &mut time_pi]);
        print_row(&format!("`agent -p` with {description}"), "ms", times[0], "Pi", times[1]);
    }
}
