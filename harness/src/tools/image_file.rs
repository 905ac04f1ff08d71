//! Re-encodes an image file so that every provider accepts it. The result is upright, limited in size, and free of
//! EXIF metadata such as the GPS location.

use std::io::{self, Cursor, Read};

use base64::prelude::{BASE64_STANDARD, Engine};
use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::{CompressionType, FilterType, PngEncoder};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, ImageResult, Limits, Rgba, RgbaImage, imageops};

use crate::{Image, ToolOutput};

const MAX_FILE_BYTES: u64 = 50_000_000;
/// A larger PNG is encoded as JPEG, because an image is sent again with every later request.
const MAX_LOSSLESS_BYTES: usize = 1_500_000;
/// Providers downscale or reject larger images.
const MAX_DIMENSION: u32 = 2000;
/// At this quality, even random noise stays under the providers' limit of 5 MB of base64.
const JPEG_QUALITY: u8 = 80;

/// Returns the image format that `header` indicates, or `None` if `header` is not that of a supported image.
pub fn detect_format(header: &[u8]) -> Option<ImageFormat> {
    image::guess_format(header).ok().filter(ImageFormat::reading_enabled)
}

pub fn read_image(file: impl Read, format: ImageFormat) -> io::Result<ToolOutput> {
    let mut bytes = Vec::new();
    if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("the image is over 50 MB; make a smaller copy"));
    }
    let to_io_error = |cause| io::Error::other(format!("the image is damaged or too large to open ({cause})"));
    let decoder = ImageReader::with_format(Cursor::new(&bytes), format).into_decoder().map_err(to_io_error)?;
    let (width, height) = decoder.dimensions();
    let (bytes, format) =
        decode_and_resize(decoder).and_then(|pixels| encode_image(&pixels, format)).map_err(to_io_error)?;
    let scale_note =
        if width.max(height) > MAX_DIMENSION { format!(", scaled to fit {MAX_DIMENSION}") } else { "".into() };
    let images = vec![Image { media_type: format.to_mime_type().into(), data: BASE64_STANDARD.encode(bytes) }];
    Ok(ToolOutput { images, ..format!("An image of {width} by {height} pixels{scale_note}.").into() })
}

fn decode_and_resize(mut decoder: impl ImageDecoder) -> ImageResult<RgbaImage> {
    Limits::default().reserve(decoder.total_bytes())?;
    // Invalid orientation metadata does not make the image unusable.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let mut pixels = DynamicImage::from_decoder(decoder)?;
    if pixels.width().max(pixels.height()) > MAX_DIMENSION {
        pixels = pixels.thumbnail(MAX_DIMENSION, MAX_DIMENSION);
    }
    pixels.apply_orientation(orientation);
    Ok(pixels.into_rgba8())
}

/// Encodes `pixels` as PNG, which keeps text sharp. Uses JPEG if the original was a JPEG or the PNG is too large.
fn encode_image(pixels: &RgbaImage, original_format: ImageFormat) -> ImageResult<(Vec<u8>, ImageFormat)> {
    let mut bytes = Vec::new();
    if original_format != ImageFormat::Jpeg {
        pixels.write_with_encoder(PngEncoder::new_with_quality(
            &mut bytes,
            CompressionType::Level(2),
            FilterType::Up,
        ))?;
        if bytes.len() <= MAX_LOSSLESS_BYTES {
            return Ok((bytes, ImageFormat::Png));
        }
        bytes.clear();
    }
    let mut opaque_pixels = RgbaImage::from_pixel(pixels.width(), pixels.height(), Rgba([u8::MAX; 4]));
    imageops::overlay(&mut opaque_pixels, pixels, 0, 0);
    JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY).encode_image(&opaque_pixels)?;
    Ok((bytes, ImageFormat::Jpeg))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_image(width: u32, height: u32, format: ImageFormat) -> Vec<u8> {
        let mut bytes = Vec::new();
        DynamicImage::new_rgba8(width, height).write_to(Cursor::new(&mut bytes), format).unwrap();
        bytes
    }

    fn reencode_image(file: &[u8]) -> io::Result<Vec<u8>> {
        Ok(BASE64_STANDARD.decode(&read_image(file, detect_format(file).unwrap())?.images[0].data).unwrap())
    }

    fn get_reencoded_size(file: &[u8]) -> (u32, u32) {
        image::load_from_memory(&reencode_image(file).unwrap()).unwrap().into_rgb8().dimensions()
    }

    #[test]
    fn only_a_large_image_is_scaled_down() {
        for format in [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::Gif, ImageFormat::WebP] {
            assert_eq!(
                [20, 4000].map(|width| get_reencoded_size(&create_image(width, 10, format))),
                [(20, 10), (2000, 5)]
            );
        }
    }

    #[test]
    fn exif_orientation_is_applied_and_metadata_is_removed() {
        let mut photo = Vec::new();
        let rotated_exif = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0at home";
        let mut encoder = JpegEncoder::new(&mut photo);
        image::ImageEncoder::set_exif_metadata(&mut encoder, rotated_exif.into()).unwrap();
        encoder.encode_image(&RgbaImage::new(20, 10)).unwrap();
        assert_eq!(get_reencoded_size(&photo), (10, 20));
        assert_eq!(memchr::memmem::find(&reencode_image(&photo).unwrap(), b"at home"), None);
    }

    #[test]
    fn transparent_pixels_are_white_in_a_jpeg() {
        let (jpeg, _) = encode_image(&RgbaImage::new(8, 8), ImageFormat::Jpeg).unwrap();
        assert_eq!(image::load_from_memory(&jpeg).unwrap().into_rgb8()[(0, 0)].0, [u8::MAX; 3]);
    }

    #[test]
    fn corrupt_and_oversized_images_are_rejected() {
        let mut oversized_image = create_image(1, 1, ImageFormat::Gif);
        oversized_image[6..10].fill(0xff);
        for file in [&create_image(99, 99, ImageFormat::Png)[..60], &oversized_image] {
            assert!(reencode_image(file).unwrap_err().to_string().contains("damaged or too large"));
        }
        assert_eq!(detect_format(b"BMW makes cars."), None);
    }
}
