"""The request pipeline: admission, decoding, batch selection and engine execution."""
