version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # Google's API guidelines name a service by a plain noun.
    - SERVICE_SUFFIX
breaking:
  use:
    - FILE
